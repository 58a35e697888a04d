#include "client/reserve.h"

#include <bit>

#include "client/numa_preference.h"
#include "util/sizes.h"

namespace tiffin::client {

Result<wire::PinSetting> pin_setting(Pin pin, std::chrono::milliseconds soft_ttl) {
  if (pin != Pin::kSoft) return wire::PinSetting{pin, 0};
  if (soft_ttl.count() <= 0 || soft_ttl > kMaxSoftPinTtl) {
    return invalid("a soft pin of {} ms is out of range; give 1 ms to {} hours, or use a hard pin",
                   soft_ttl.count(), kMaxSoftPinTtl.count());
  }
  return wire::PinSetting{pin, static_cast<std::uint64_t>(soft_ttl.count())};
}

Status check_item(const Call& call, const wire::Reserve::Item& item) {
  TIFFIN_TRY(check_key(item.key));
  if (!item.parent.empty()) {
    if (call.scope().kind != KeyKind::kBlock) return invalid("only a block can have a parent");
    if (item.parent == item.key) return invalid("a block cannot be its own parent");
    TIFFIN_TRY(check_key(item.parent));
  }
  if (item.size == 0) {
    return invalid("the value of '{}' is empty; store at least 1 byte", printable(item.key));
  }
  if (item.size > call.session().capacity()) {
    return invalid(
        "the value of '{}' has {} bytes and the whole store {}; split it, or give the "
        "node more memory",
        printable(item.key), item.size, call.session().capacity());
  }
  return {};
}

Error no_space_error(std::string_view key, std::uint64_t size) {
  return fail(Code::kStoreFull,
              "no room for '{}' ({}): the store, or the namespace's quota, is full of pinned, "
              "leased or open objects, or the disk is behind; release or remove some, or give the "
              "node more memory",
              printable(key), format_size(size));
}

Result<wire::Reserve> empty_request(const Call& call, const PutOptions& options) {
  if (options.overwrite && call.scope().kind == KeyKind::kBlock) {
    return invalid("a block is immutable and cannot be overwritten; remove it, or use a named key");
  }
  if (options.replicas < 1 || options.replicas > kMaxReplicas) {
    return invalid("replicas is {}; give 1 to {}", options.replicas, kMaxReplicas);
  }
  if (!std::has_single_bit(options.element_bytes) || options.element_bytes > 8)
    return invalid("element_bytes is {}; give 1, 2, 4 or 8", options.element_bytes);
  TIFFIN_LET(pin, pin_setting(options.pin, options.soft_pin_ttl));
  return wire::Reserve{.scope = call.scope(),
                       .pin = pin,
                       .overwrite = options.overwrite,
                       .atomic = options.atomic,
                       .wait = options.wait_for_room,
                       .items = {},
                       .replicas = static_cast<std::uint8_t>(options.replicas),
                       .preferred_numa_node = preferred_numa_node(call),
                       .is_filled_by_gpu = call.device() != nullptr && call.session().is_local(),
                       .element_bytes = static_cast<std::uint8_t>(options.element_bytes)};
}

Result<wire::ReserveReply> reserve_space(const Call& call, const CancelGuard& cancel_guard,
                                         const wire::Reserve& request) {
  Result<wire::ReserveReply> reply =
      call.session().channel().send_request(cancel_guard.id(), request, call.deadline());
  if (!reply.ok()) {
    if (reply.error().code != Code::kStoreFull) return reply;
    return wire::ReserveReply{std::vector<wire::ReserveReply::Item>(request.items.size())};
  }
  if (reply->items.size() != request.items.size()) return Channel::malformed_reply();
  return reply;
}

Result<wire::Outcomes> commit(Call& call, std::uint64_t reservation, std::uint64_t replica_bytes) {
  const Time start = Clock::now();
  Result<wire::Outcomes> reply = call.send_request(wire::Commit{reservation});
  if (replica_bytes > 0)
    call.extend(std::min(Clock::now() - start, transfer_allowance(replica_bytes)));
  return reply;
}

}  // namespace tiffin::client

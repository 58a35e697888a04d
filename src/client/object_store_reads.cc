#include "client/object_store_reads.h"

#include <algorithm>

#include "protocol/wire/object_store_messages.h"

namespace tiffin::client {
namespace {

// Returns the first request's keys, and removes them from `keys`.
wire::BlockKeys take_part(const Call& call, std::span<const BlockKey>& keys) {
  const std::span<const BlockKey> part = keys.first(std::min(keys.size(), wire::kMaxBlockKeys));
  keys = keys.subspan(part.size());
  return {call.scope().namespace_name, wire::pack(part)};
}

// A node that is still there has refused the request, for example because its queue is full.
bool is_refusal(const Call& call, const Error& error) {
  return error.code == Code::kUnavailable && call.session().usable();
}

}  // namespace

Result<std::vector<std::uint32_t>> find_in_object_store(const Call& call,
                                                        std::span<const BlockKey> keys) {
  const std::size_t count = keys.size();
  std::vector<std::uint32_t> sizes;
  while (!keys.empty()) {
    const auto reply = call.send_request(wire::FindInObjectStore{take_part(call, keys)});
    if (!reply.ok() && is_refusal(call, reply.error())) break;
    TIFFIN_TRY(reply);
    const auto found = wire::unpack<std::uint32_t>(reply->packed);
    if (!found || sizes.size() + found->size() != count - keys.size())
      return Channel::malformed_reply();
    sizes.insert(sizes.end(), found->begin(), found->end());
  }
  sizes.resize(count);
  return sizes;
}

Result<bool> start_object_store_load(const Call& call, std::span<const BlockKey> keys,
                                     std::chrono::duration<double> max_time) {
  const auto max_ms =
      static_cast<std::uint32_t>(std::min<double>(max_time.count() * 1e3, UINT32_MAX));
  while (!keys.empty()) {
    const auto reply = call.send_request(wire::LoadFromObjectStore{take_part(call, keys), max_ms});
    if (!reply.ok() && is_refusal(call, reply.error())) return false;
    TIFFIN_TRY(reply);
    if (reply->value == 0) return false;
  }
  return true;
}

Result<bool> await_object_store_load(Call& call, std::span<const BlockKey> keys,
                                     std::uint64_t bytes) {
  const Time start = Clock::now();
  // A quarter of the time stays for the blocks that have arrived.
  Deadline deadline = call.deadline();
  deadline.extend(transfer_allowance(bytes) - ((deadline.expiry() - start) / 4));
  Channel& channel = call.session().channel();
  Result<wire::NumberReply> reply = wire::NumberReply{1};
  while (!keys.empty() && reply.ok()) {
    const wire::LoadFromObjectStore request{.blocks = take_part(call, keys), .wait = true};
    reply = channel.send_request(channel.new_id(), request, deadline);
  }
  // As with a disk, the time spent reading does not count against the caller's timeout.
  call.extend(std::min(Clock::now() - start, transfer_allowance(bytes)));
  if (reply.ok()) return reply->value != 0;
  if (reply.error().code == Code::kTimeout || is_refusal(call, reply.error())) return false;
  return reply.error();
}

}  // namespace tiffin::client

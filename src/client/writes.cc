// A put is reserve, fill, commit: two round trips, and the client copies in between.
#include "client/writes.h"

#include "base/sizes.h"
#include "client/numa_preference.h"
#include "client/parts.h"
#include "client/remote_writes.h"
#include "client/streams.h"

namespace tiffin {
namespace client {
namespace {

static_assert(kMaxAtomicKeys <= wire::kMaxListItems);

using wire::Outcome;

std::uint64_t size_of(const PutItem& item) {
  std::uint64_t size = 0;
  for (const Source& piece : item.value) size += piece.size();
  return size;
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
  if (item.size > call.connection().capacity()) {
    return invalid(
        "the value of '{}' has {} bytes and the whole store {}; split it, or give the "
        "node more memory",
        printable(item.key), item.size, call.connection().capacity());
  }
  return {};
}

Error no_room(std::string_view key, std::uint64_t size) {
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
  TIFFIN_LET(pin, pin_setting(options.pin, options.soft_pin_ttl));
  return wire::Reserve{.scope = call.scope(),
                       .pin = pin,
                       .overwrite = options.overwrite,
                       .atomic = options.atomic,
                       .wait = options.wait_for_room,
                       .items = {},
                       .replicas = static_cast<std::uint8_t>(options.replicas),
                       .preferred_numa_node = preferred_numa_node(call)};
}

// A request that stayed parked is answered here, with no room for any item.
Result<wire::Grants> ask_for_room(const Call& call, const Claim& claim,
                                  const wire::Reserve& request) {
  Result<wire::Grants> grants =
      call.connection().channel().ask(claim.id(), request, call.deadline());
  if (!grants.ok()) {
    if (grants.error().code != Code::kStoreFull) return grants;
    return wire::Grants{std::vector<wire::Grants::Item>(request.items.size())};
  }
  if (grants->items.size() != request.items.size()) return Channel::malformed_answer();
  return grants;
}

Result<wire::Outcomes> commit(Call& call, std::uint64_t reservation, std::uint64_t bytes_to_copy) {
  const Time start = Clock::now();
  Result<wire::Outcomes> reply = call.ask(wire::Commit{reservation});
  if (bytes_to_copy > 0) call.extend(std::min(Clock::now() - start, allowance_for(bytes_to_copy)));
  return reply;
}

class BatchWriter {
 public:
  BatchWriter(Call& call, std::span<const PutItem> items, wire::Reserve request)
      : call_(call), items_(items), request_(std::move(request)), results_(items.size()) {}

  Batch<bool> run() {
    std::vector<std::size_t> valid;
    for (std::size_t at = 0; at < items_.size(); ++at) {
      const Status checked = check_item(call_, wire_item(at));
      if (checked.ok()) {
        valid.push_back(at);
      } else if (request_.atomic) {
        return checked.error();
      } else {
        results_[at] = checked.error();
      }
    }
    for (const std::span<std::size_t> part : parts_of(std::span(valid))) {
      for (std::vector<std::size_t> left(part.begin(), part.end()); !left.empty();) {
        TIFFIN_TRY(round(left));
      }
    }
    if (request_.atomic && !items_.empty() && !results_[0].ok()) return results_[0].error();
    return std::move(results_);
  }

 private:
  wire::Reserve::Item wire_item(std::size_t at) const {
    return {items_[at].key, items_[at].parent, size_of(items_[at])};
  }

  // Stores what fits of `left`, and leaves the rest in it.
  Status round(std::vector<std::size_t>& left) {
    if (out_of_time_) {
      give_up(std::exchange(left, {}));
      return {};
    }
    request_.items.clear();
    for (const std::size_t at : left) request_.items.push_back(wire_item(at));
    Claim claim(call_.connection());
    const Time asked = Clock::now();
    TIFFIN_LET(grants, ask_for_room(call_, claim, request_));
    const Clock::duration waited = Clock::now() - asked;

    kernels::CopyPlan plan;
    std::uint64_t bytes = 0;
    std::vector<std::size_t> granted;
    std::vector<std::size_t> put_off;
    for (std::size_t row = 0; row < left.size(); ++row) {
      const wire::Grants::Item& grant = grants.items[row];
      if (grant.outcome == Outcome::kYes) {
        const std::uint64_t size = request_.items[row].size;
        if (call_.connection().is_local()) {
          plan.gather(call_.connection().for_writing(grant.offset, size).data(),
                      items_[left[row]].value);
        }
        bytes += size;
        granted.push_back(left[row]);
      } else if (grant.outcome != Outcome::kNo) {
        put_off.push_back(left[row]);
      }
    }
    if (put_off.size() == left.size()) {
      give_up(std::exchange(left, {}));
      return {};
    }
    left = std::move(put_off);
    // A batch that the disk takes in bit by bit is making progress, not waiting.
    call_.extend(std::min(waited, allowance_for(bytes)));
    if (!granted.empty()) TIFFIN_TRY(fill_and_commit(plan, bytes, claim, granted));
    claim.keep();
    return {};
  }

  Status fill_and_commit(const kernels::CopyPlan& plan, std::uint64_t bytes, const Claim& claim,
                         const std::vector<std::size_t>& granted) {
    if (call_.connection().is_local()) {
      TIFFIN_TRY(call_.copy(plan));
    } else {
      std::vector<std::span<const Source>> values;
      for (const std::size_t at : granted) values.push_back(items_[at].value);
      TIFFIN_TRY(fill_remotely(call_, claim.id(), values));
    }
    TIFFIN_LET(reply, commit(call_, claim.id(), bytes * (request_.replicas - 1U)));
    if (reply.outcomes.size() != granted.size()) return Channel::malformed_answer();
    for (std::size_t row = 0; row < granted.size(); ++row) {
      results_[granted[row]] = reply.outcomes[row] == Outcome::kYes;
    }
    return {};
  }

  void give_up(const std::vector<std::size_t>& positions) {
    for (const std::size_t at : positions)
      results_[at] = no_room(items_[at].key, size_of(items_[at]));
    call_.note_shortfall(Code::kStoreFull);
    out_of_time_ = request_.wait;
    request_.starved = true;
  }

  Call& call_;
  std::span<const PutItem> items_;
  wire::Reserve request_;
  std::vector<Result<bool>> results_;
  bool out_of_time_ = false;  // The deadline passed in a wait for room.
};

Status check_group(const Call& call, std::span<const PutItem> items) {
  if (items.size() > kMaxAtomicKeys) {
    return invalid("an atomic put has {} keys and the limit is {}; split it", items.size(),
                   kMaxAtomicKeys);
  }
  std::uint64_t total = 0;
  for (const PutItem& item : items) total += footprint(size_of(item));
  if (total > call.connection().capacity()) {
    return invalid(
        "an atomic put needs {} bytes and the whole store has {}; split it, or give the "
        "node more memory",
        total, call.connection().capacity());
  }
  return {};
}

Result<std::optional<Reservation>> reserve(const Call& call, std::string_view key,
                                           std::uint64_t size, const PutOptions& options) {
  TIFFIN_LET(request, empty_request(call, options));
  request.items.push_back({key, {}, size});
  TIFFIN_TRY(check_item(call, request.items[0]));
  TIFFIN_LET(staging, call.connection().is_local() ? std::shared_ptr<std::byte>()
                                                   : make_staging(size, nullptr));
  Claim claim(call.connection());
  TIFFIN_LET(grants, ask_for_room(call, claim, request));
  const wire::Grants::Item& grant = grants.items[0];
  if (grant.outcome == wire::Outcome::kNoRoom) return no_room(key, size);
  claim.keep();
  if (grant.outcome != wire::Outcome::kYes) return std::nullopt;
  if (!call.connection().is_local()) {
    return Reservation(call.shared_connection(), claim.id(), {staging.get(), size}, staging);
  }
  return Reservation(call.shared_connection(), claim.id(),
                     call.connection().for_writing(grant.offset, size));
}

}  // namespace

Result<wire::PinSetting> pin_setting(Pin pin, std::chrono::milliseconds soft_ttl) {
  if (pin != Pin::kSoft) return wire::PinSetting{pin, 0};
  if (soft_ttl.count() <= 0 || soft_ttl > kMaxSoftPinTtl) {
    return invalid("a soft pin of {} ms is out of range; give 1 ms to {} hours, or use a hard pin",
                   soft_ttl.count(), kMaxSoftPinTtl.count());
  }
  return wire::PinSetting{pin, static_cast<std::uint64_t>(soft_ttl.count())};
}

Batch<bool> put_many(Call& call, std::span<const PutItem> items, const PutOptions& options) {
  if (options.atomic) TIFFIN_TRY(check_group(call, items));
  TIFFIN_LET(request, empty_request(call, options));
  return BatchWriter(call, items, std::move(request)).run();
}

}  // namespace client

Result<bool> Client::put(std::string_view key, Source value, const PutOptions& options,
                         const CallOptions& call) const {
  const PutItem item{key, {&value, 1}};
  return client::only(put_many({&item, 1}, options, call));
}

Batch<bool> Client::put_many(std::span<const PutItem> items, const PutOptions& options,
                             const CallOptions& call) const {
  TIFFIN_LET(begun, client::Call::begin(*this, call, items.size()));
  return begun.finish(client::Operation::kPut, client::put_many(begun, items, options));
}

Result<std::optional<Reservation>> Client::reserve(std::string_view key, std::uint64_t size,
                                                   const PutOptions& options,
                                                   const CallOptions& call) const {
  TIFFIN_LET(begun, client::Call::begin(*this, call));
  return begun.finish(client::Operation::kReserve, client::reserve(begun, key, size, options));
}

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  std::swap(connection_, other.connection_);
  std::swap(id_, other.id_);
  std::swap(bytes_, other.bytes_);
  std::swap(staging_, other.staging_);
  return *this;
}

Result<bool> Reservation::commit(const CallOptions& call) {
  if (!connection_) return invalid("the reservation was committed or aborted; reserve again");
  if (connection_->stamp().inherited()) {
    return invalid("the reservation belongs to the parent process; reserve again in this one");
  }
  client::Call resumed = client::Call::resume(connection_, call);
  const Source whole = source_of(bytes_);
  const std::span<const Source> value(&whole, 1);
  const Status filled = staging_ ? client::fill_remotely(resumed, id_, {&value, 1}) : Status();
  const auto reply = resumed.finish(client::Operation::kCommit,
                                    filled.ok() ? client::commit(resumed, id_, 0) : filled.error());
  if (!reply.ok()) {
    abort();
    return reply.error();
  }
  connection_.reset();
  staging_.reset();
  bytes_ = {};
  return reply->outcomes == std::vector{wire::Outcome::kYes};
}

void Reservation::abort() {
  if (connection_ && !connection_->stamp().inherited()) {
    connection_->channel().tell(wire::Cancel{id_});
  }
  connection_.reset();
  staging_.reset();
  bytes_ = {};
}

}  // namespace tiffin

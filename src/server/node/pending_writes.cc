#include "server/node/pending_writes.h"

#include <algorithm>
#include <unordered_set>

namespace tiffin::node {

using wire::Outcome;

Status PendingWrites::serve(RequestId request, const wire::Reserve& reserve,
                            std::string_view body) {
  TIFFIN_TRY(check(reserve));
  // Apply the hits that clients have reported through shared memory before choosing victims.
  locked_store_.store().drain_access_log();
  const Time arrived_at = Clock::now();
  if (try_respond(request, reserve, arrived_at)) return {};
  if (blocked_.size() >= kMaxBlocked || blocked_bytes_ + body.size() > kMaxBlockedBytes) {
    return fail(Code::kStoreFull,
                "the store is full and too many puts are waiting; try again later");
  }
  BlockedPut& blocked =
      blocked_.emplace_back(BlockedPut{request, {}, std::string(body), arrived_at});
  blocked.reserve = wire::decode<wire::Reserve>(blocked.body).value_or(wire::Reserve{});
  blocked_bytes_ += body.size();
  responder_.respond(request, wire::Blocked{});
  return {};
}

Result<cluster::PendingPut> PendingWrites::take_filled(RequestId reservation) {
  const auto taken = reservations_.extract(reservation);
  if (taken.empty()) return invalid("the reservation has ended; reserve again");
  const auto is_missing = [](Reservation::FillState filled) {
    return filled != Reservation::FillState::kFilled;
  };
  if (std::ranges::any_of(taken.mapped()->filled, is_missing)) {
    return invalid("some values of the reservation have not arrived; reserve again");
  }
  return std::exchange(taken.mapped()->put, {});
}

std::shared_ptr<Reservation> PendingWrites::find(RequestId reservation) const {
  const auto found = reservations_.find(reservation);
  return found != reservations_.end() ? found->second : nullptr;
}

void PendingWrites::cancel(RequestId request) {
  reservations_.erase(request);
  remove_blocked_if([&](const BlockedPut& blocked) { return blocked.request == request; });
}

void PendingWrites::cancel_blocked(SessionId session) {
  remove_blocked_if([&](const BlockedPut& blocked) { return blocked.request.first == session; });
}

void PendingWrites::end_session(SessionId session, const Fd& socket) {
  cancel_blocked(session);
  const auto [first, end] = requests_of(reservations_, session);
  std::vector<std::shared_ptr<Reservation>> at_risk;
  for (auto open = first; open != end; ++open) {
    if (open->second->is_filled_by_gpu) at_risk.push_back(open->second);
  }
  if (!at_risk.empty()) exiting_.push_back({PeerExit(socket), std::move(at_risk)});
  reservations_.erase(first, end);
}

Time PendingWrites::release_after_exits(Time now) {
  constexpr std::chrono::milliseconds kExitPollInterval{10};
  exiting_.remove_if([&](const ExitingClient& client) { return client.exit.has_happened(now); });
  return exiting_.empty() ? Time::max() : now + kExitPollInterval;
}

Time PendingWrites::retry_blocked(Time now) {
  if (blocked_.empty()) return Time::max();
  if (now < next_retry_) return next_retry_;
  locked_store_.store().drain_access_log();
  remove_blocked_if([&](const BlockedPut& blocked) {
    store_mutex.assert_held();
    return try_respond(blocked.request, blocked.reserve, blocked.arrived_at);
  });
  // Failing retries may use at most a fifth of the event loop's time.
  next_retry_ = blocked_.empty() ? now : now + 5 * (Clock::now() - now);
  // The event loop calls this again after any event. But none signals free space on other nodes, a
  // stalled spill (a move of values to them) or a stalled network read, so those cases poll.
  constexpr std::chrono::milliseconds kPollInterval{25};
  const bool polls =
      !blocked_.empty() && (cluster_member_ != nullptr || locked_store_.inflight_reads().any());
  return polls ? now + kPollInterval : Time::max();
}

// The client library makes the same checks for each key. These guard against other clients.
Status PendingWrites::check(const wire::Reserve& reserve) const {
  TIFFIN_TRY(check_namespace(reserve.scope.namespace_name));
  const bool named = reserve.scope.kind == KeyKind::kNamed;
  if (!named && reserve.overwrite) return invalid("a block is immutable");
  if (reserve.replicas < 1 || reserve.replicas > kMaxReplicas)
    return invalid("replicas is {}; give 1 to {}", reserve.replicas, kMaxReplicas);
  if (cluster_member_ == nullptr && reserve.replicas > 1) {
    return invalid("replicas is {}, but one node keeps one copy; give 1, or start a cluster",
                   reserve.replicas);
  }
  if (const std::size_t nodes =
          reserve.replicas > 1 ? cluster_member_->context().peers.view()->size() : 1;
      nodes < reserve.replicas) {
    return fail(Code::kUnavailable,
                "replicas is {}, but the cluster has {} node(s); give fewer, or add a node",
                reserve.replicas, nodes);
  }
  for (const wire::Reserve::Item& item : reserve.items) {
    TIFFIN_TRY(check_key(item.key));
    if (item.parent.size() > (named ? 0 : kMaxKeyBytes)) return invalid("the parent is not valid");
    if (item.size == 0 || item.size > locked_store_.capacity())
      return invalid("the size is not valid");
  }
  return check_quota(reserve);
}

// A put that can never fit in the quota fails at once instead of blocking.
Status PendingWrites::check_quota(const wire::Reserve& reserve) const {
  const std::uint64_t quota = locked_store_.store().quota_of(reserve.scope.namespace_name);
  if (quota == 0) return {};
  std::uint64_t bytes = 0;
  for (const wire::Reserve::Item& item : reserve.items) {
    bytes = (reserve.atomic ? bytes : 0) + footprint(item.size);
    if (bytes <= quota) continue;
    return invalid(
        "'{}'{} needs {}, but namespace '{}' has a quota of {}; split it, or raise --quota",
        printable(item.key), reserve.atomic ? " with its group" : "", format_size(bytes),
        printable(reserve.scope.namespace_name), format_size(quota));
  }
  return {};
}

bool PendingWrites::try_respond(RequestId request, const wire::Reserve& reserve, Time arrived_at) {
  const auto has_no_space = [](const auto& item) { return item.outcome == Outcome::kNoSpace; };
  // Each item starts as kNoSpace, and may become kYes (reserved) or kNo (the key has a value).
  wire::ReserveReply reply{std::vector<wire::ReserveReply::Item>(reserve.items.size())};
  std::vector<store::Slot> slots;
  const std::uint64_t group_bytes = reserve.atomic ? footprint_of(reserve) : 0;
  // Waiting for a spill avoids evicting values that other nodes have space for. The 0 is the number
  // of bytes that follow, since an atomic put asks for all at once.
  bool space_is_coming = cluster_member_ != nullptr && group_bytes > 0 &&
                         cluster_member_->spiller().should_wait(group_bytes, 0);
  if (!space_is_coming &&
      (!reserve.atomic || locked_store_.store().may_fit(reserve.scope.namespace_name, group_bytes)))
    space_is_coming = grant(reserve, reply, slots);
  if (reserve.atomic && std::ranges::any_of(reply.items, has_no_space)) {
    // Two atomic puts that each kept a part could deadlock.
    abort(std::exchange(slots, {}));
    std::ranges::fill(reply.items, wire::ReserveReply::Item{});
  }
  if (!reply.items.empty() && std::ranges::all_of(reply.items, has_no_space)) {
    // Even a put that does not wait for space blocks if space is about to be freed.
    if (space_is_coming || locked_store_.disk().writes().backlog_bytes() > 0) return false;
    // The bytes that must be freed for any progress. The rest of the put is wanted later.
    const std::uint64_t first = reserve.atomic ? group_bytes : reserve.items[0].size;
    const bool is_spilling_pins =
        cluster_member_ != nullptr && cluster_member_->spiller().request_pin_spill(
                                          first, footprint_of(reserve) - first, arrived_at);
    // Values that are being read over the network hold memory that is normally released soon.
    if (is_spilling_pins || reserve.wait || locked_store_.inflight_reads().should_wait(arrived_at))
      return false;
  }

  if (!slots.empty()) {
    cluster::PendingPut put{std::string(reserve.scope.namespace_name),
                            reserve.scope.kind,
                            std::move(slots),
                            reserve.pin,
                            reserve.overwrite,
                            reserve.atomic,
                            reserve.wait,
                            reserve.replicas};
    const bool is_remote = is_on_network(request.first);
    auto reservation = std::make_shared<Reservation>(locked_store_, std::move(put), is_remote);
    reservation->is_filled_by_gpu = reserve.is_filled_by_gpu && !is_remote;
    reservations_[request] = std::move(reservation);
  }
  responder_.respond(request, reply);
  return true;
}

// Reserves the items that fit. Returns whether any was deferred to wait for a spill.
bool PendingWrites::grant(const wire::Reserve& reserve, wire::ReserveReply& reply,
                          std::vector<store::Slot>& slots) {
  // All parents are protected before anything is reserved: a prompt has a chain for each layer
  // group, and one chain must not grow by evicting another.
  store::Store::EvictionGuard parents(locked_store_.store());
  std::uint64_t remaining_bytes = 0;
  for (const wire::Reserve::Item& item : reserve.items) {
    if (!item.parent.empty()) parents.add(reserve.scope, item.parent);
    remaining_bytes += item.size;
  }
  // The smallest size that is known not to fit. 0 refuses everything until the disk catches up.
  std::uint64_t too_large =
      locked_store_.disk().writes().is_backlog_full() ? 0 : locked_store_.capacity() + 1;
  bool waits_for_spill = false;
  // A later write of the same key, or a later block of a chain, must not overtake a deferred one.
  std::unordered_set<std::string_view> deferred;
  for (std::size_t position = 0; position < reserve.items.size(); ++position) {
    const wire::Reserve::Item& item = reserve.items[position];
    remaining_bytes -= item.size;
    if (has_value(reserve, item.key) && locked_store_.store().touch(reserve.scope, item.key)) {
      reply.items[position].outcome = Outcome::kNo;
      continue;
    }
    // The client sets `reject_children` if a block in an earlier request of this put did not fit.
    const bool starved = reserve.reject_children || !deferred.empty();
    if (item.size < too_large && !deferred.contains(item.key) &&
        (item.parent.empty() || !starved)) {
      const bool spills = cluster_member_ != nullptr && !reserve.atomic &&
                          cluster_member_->spiller().should_wait(item.size, remaining_bytes);
      const store::Slot slot =
          spills ? store::kNoSlot
                 : locked_store_.store().reserve(reserve.scope, item.key, item.parent, item.size,
                                                 reserve.preferred_numa_node);
      if (slot != store::kNoSlot) {
        slots.push_back(slot);
        reply.items[position] = {Outcome::kYes, locked_store_.store().offset_of(slot)};
        continue;
      }
      waits_for_spill = waits_for_spill || spills;
      too_large = item.size;
    }
    deferred.insert(item.key);
  }
  return waits_for_spill;
}

// A node that has lost its membership lease, or is still recovering, cannot tell whether its named
// key is current. It then treats the key as absent, and the commit checks again.
bool PendingWrites::has_value(const wire::Reserve& reserve, std::string_view key) {
  return !reserve.overwrite && locked_store_.store().contains(reserve.scope, key) &&
         (reserve.scope.kind == KeyKind::kBlock || locked_store_.serves_named_keys());
}

std::uint64_t PendingWrites::footprint_of(const wire::Reserve& reserve) {
  std::uint64_t bytes = 0;
  for (const wire::Reserve::Item& item : reserve.items) {
    if (!has_value(reserve, item.key)) bytes += footprint(item.size);
  }
  return bytes;
}

void PendingWrites::abort(const std::vector<store::Slot>& slots) {
  for (const store::Slot slot : slots) locked_store_.store().abort(slot);
}

void PendingWrites::remove_blocked_if(const std::function<bool(const BlockedPut&)>& condition) {
  blocked_.remove_if([&](const BlockedPut& blocked) {
    if (!condition(blocked)) return false;
    blocked_bytes_ -= blocked.body.size();
    return true;
  });
}

}  // namespace tiffin::node

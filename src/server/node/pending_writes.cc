#include "server/node/pending_writes.h"

#include <algorithm>

namespace tiffin::node {

Status PendingWrites::serve(RequestId request, const wire::Reserve& reserve,
                            std::string_view body) {
  TIFFIN_TRY(check(reserve));
  const Time arrived_at = Clock::now();
  auto attempt = std::make_unique<ReserveAttempt>(locked_store_, cluster_member_);
  store::WorkBudget budget = store::WorkBudget::timed();
  const bool has_ended = attempt->advance(reserve, budget);
  if (has_ended && try_respond(request, reserve, *attempt, arrived_at)) return {};
  if (blocked_count() >= kMaxBlocked || waiting_bytes_ + body.size() > kMaxBlockedBytes) {
    return fail(Code::kStoreFull,
                "the store is full and too many puts are waiting; try again later");
  }
  WaitingPut& put = active_.emplace_back(
      WaitingPut{request, {}, std::string(body), arrived_at, std::move(attempt)});
  put.reserve = wire::decode<wire::Reserve>(put.body).value_or(wire::Reserve{});
  waiting_bytes_ += body.size();
  if (has_ended) {
    block(std::prev(active_.end()));
    return {};
  }
  // The windows of a put are best reserved in order. A long wait for space must not hold up the
  // client's other calls, though.
  constexpr unsigned kMaxTurnsInOrder = 16;
  responder_.continue_later([this, request, turns = 0U]() mutable {
    return ++turns > kMaxTurnsInOrder ||
           std::ranges::find(active_, request, &WaitingPut::request) == active_.end();
  });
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
  remove_waiting_if([&](const WaitingPut& put) { return put.request == request; });
}

void PendingWrites::cancel_blocked(SessionId session) {
  remove_waiting_if([&](const WaitingPut& put) { return put.request.first == session; });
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
  if (now >= next_retry_ && !blocked_.empty()) {
    active_.splice(active_.end(), blocked_);
    next_retry_ = Time::max();
  }
  // The oldest puts come first. Each may use one slice, so a long compaction does not stop the
  // rest.
  constexpr std::uint64_t kStepsPerVisit = 16;
  constexpr unsigned kSlicesPerTurn = 2;
  store::WorkBudget turn(kSlicesPerTurn * store::WorkBudget::kSliceSteps);
  bool has_atomic_attempt = false;
  for (auto next = active_.begin(); next != active_.end() && !turn.is_spent();) {
    const auto put = next++;
    // Atomic puts take turns, or each could keep the other from fitting.
    if (put->reserve.atomic && std::exchange(has_atomic_attempt, true)) continue;
    store::WorkBudget slice = store::WorkBudget::timed();
    advance(put, slice);
    turn.spend(slice.is_spent() ? store::WorkBudget::kSliceSteps
                                : std::max(slice.spent(), kStepsPerVisit));
  }
  if (next_retry_ == Time::max() && std::ranges::none_of(active_, &WaitingPut::has_blocked)) {
    // Failing retries may use at most a fifth of the event loop's time.
    next_retry_ = blocked_.empty() ? now : now + (5 * retry_time_);
    retry_time_ = {};
  } else if (now < next_retry_ && active_.empty() && !blocked_.empty()) {
    return next_retry_;
  }
  // The event loop calls this again after any event. But none signals free space on other nodes, or
  // a stalled spill or network read, and one may have come in the middle of an attempt.
  constexpr std::chrono::milliseconds kPollInterval{25};
  if (!active_.empty()) return now;
  return blocked_.empty() ? Time::max() : now + kPollInterval;
}

void PendingWrites::advance(WaitingPuts::iterator put, store::WorkBudget& budget) {
  const Time start = Clock::now();
  if (!put->attempt)
    put->attempt = std::make_unique<ReserveAttempt>(locked_store_, cluster_member_);
  const bool has_ended = put->attempt->advance(put->reserve, budget);
  if (put->has_blocked) retry_time_ += Clock::now() - start;
  if (!has_ended) return;
  if (!try_respond(put->request, put->reserve, *put->attempt, put->arrived_at)) return block(put);
  waiting_bytes_ -= put->body.size();
  active_.erase(put);
}

void PendingWrites::block(WaitingPuts::iterator put) {
  put->attempt.reset();
  if (!std::exchange(put->has_blocked, true)) responder_.respond(put->request, wire::Blocked{});
  blocked_.splice(blocked_.end(), active_, put);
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
        "'{}'{} needs {}, but namespace '{}' is under a quota of {}; split it, or raise --quota",
        printable(item.key), reserve.atomic ? " with its group" : "", format_size(bytes),
        printable(reserve.scope.namespace_name), format_size(quota));
  }
  return {};
}

bool PendingWrites::try_respond(RequestId request, const wire::Reserve& reserve,
                                ReserveAttempt& attempt, Time arrived_at) {
  if (!reserve.items.empty() && !attempt.has_decided_any() &&
      should_block(reserve, attempt, arrived_at))
    return false;
  if (std::vector<store::Slot> slots = attempt.take_slots(); !slots.empty()) {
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
  responder_.respond(request, attempt.reply());
  return true;
}

bool PendingWrites::should_block(const wire::Reserve& reserve, ReserveAttempt& attempt,
                                 Time arrived_at) {
  // Even a put that does not wait for space blocks if space is about to be freed.
  if (attempt.waits_for_spill() ||
      locked_store_.disk().request_memory(reserve.scope.namespace_name, reserve.pin.pin))
    return true;
  if (cluster_member_ != nullptr) {
    // The bytes that must be freed for any progress. The rest of the put is wanted later.
    const std::uint64_t all = attempt.footprint_of(reserve);
    const std::uint64_t first = reserve.atomic ? all : std::min(all, reserve.items[0].size);
    if (cluster_member_->spiller().request_pin_spill(first, all - first, arrived_at)) return true;
  }
  // Values that are being read over the network hold memory that is normally released soon.
  return reserve.wait || locked_store_.inflight_reads().should_wait(arrived_at);
}

void PendingWrites::remove_waiting_if(const std::function<bool(const WaitingPut&)>& condition) {
  for (WaitingPuts* const puts : {&active_, &blocked_}) {
    puts->remove_if([&](const WaitingPut& put) {
      if (!condition(put)) return false;
      waiting_bytes_ -= put.body.size();
      return true;
    });
  }
}

}  // namespace tiffin::node

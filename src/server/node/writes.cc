#include "server/node/writes.h"

#include <algorithm>
#include <unordered_set>

namespace tiffin::node {

using wire::Outcome;

Status Writes::serve(RequestId request, const wire::Reserve& reserve, std::string_view body) {
  TIFFIN_TRY(check(reserve));
  desk_.store().hear_readers();
  const Time came = Clock::now();
  if (try_answer(request, reserve, came)) return {};
  if (parked_.size() >= kMaxParked || parked_bytes_ + body.size() > kMaxParkedBytes) {
    return fail(Code::kStoreFull,
                "the store is full and too many puts are waiting; try again later");
  }
  Parked& parked = parked_.emplace_back(Parked{request, {}, std::string(body), came});
  parked.reserve = wire::decode<wire::Reserve>(parked.body).value_or(wire::Reserve{});
  parked_bytes_ += body.size();
  mailbox_.answer(request, wire::Parked{});
  return {};
}

Result<cluster::Put> Writes::take(RequestId reservation) {
  const auto taken = reservations_.extract(reservation);
  if (taken.empty()) return invalid("the reservation has ended; reserve again");
  const auto is_missing = [](Reservation::Filled filled) {
    return filled != Reservation::Filled::kYes;
  };
  if (std::ranges::any_of(taken.mapped()->filled, is_missing)) {
    return invalid("some values of the reservation have not arrived; reserve again");
  }
  return std::exchange(taken.mapped()->put, {});
}

std::shared_ptr<Reservation> Writes::find(RequestId reservation) const {
  const auto found = reservations_.find(reservation);
  return found != reservations_.end() ? found->second : nullptr;
}

void Writes::cancel(RequestId request) {
  reservations_.erase(request);
  unpark_if([&](const Parked& parked) { return parked.request == request; });
}

void Writes::cancel_parked(SessionId session) {
  unpark_if([&](const Parked& parked) { return parked.request.first == session; });
}

void Writes::end_session(SessionId session, const Fd& socket) {
  cancel_parked(session);
  const auto [first, end] = requests_of(reservations_, session);
  std::vector<std::shared_ptr<Reservation>> at_risk;
  for (auto open = first; open != end; ++open) {
    if (open->second->is_filled_by_gpu) at_risk.push_back(open->second);
  }
  if (!at_risk.empty()) exiting_.push_back({PeerExit(socket), std::move(at_risk)});
  reservations_.erase(first, end);
}

Time Writes::release_after_exits(Time now) {
  constexpr std::chrono::milliseconds kExitPollInterval{10};
  exiting_.remove_if([&](const ExitingClient& client) { return client.exit.has_happened(now); });
  return exiting_.empty() ? Time::max() : now + kExitPollInterval;
}

Time Writes::retry_parked(Time now) {
  if (parked_.empty()) return Time::max();
  if (now < next_retry_) return next_retry_;
  desk_.store().hear_readers();
  unpark_if([&](const Parked& parked) {
    store_mutex.assert_held();
    return try_answer(parked.request, parked.reserve, parked.came);
  });
  // Failing retries may use at most a fifth of the event loop's time.
  next_retry_ = parked_.empty() ? now : now + 5 * (Clock::now() - now);
  // No event signals free space on other nodes, or a stalled spill or network read, so this polls.
  constexpr std::chrono::milliseconds kPollInterval{25};
  const bool polls = !parked_.empty() && (pool_ != nullptr || desk_.sends().any());
  return polls ? now + kPollInterval : Time::max();
}

// The client library makes the same checks for each key. These guard against other clients.
Status Writes::check(const wire::Reserve& reserve) const {
  TIFFIN_TRY(check_namespace(reserve.scope.space));
  const bool named = reserve.scope.kind == KeyKind::kNamed;
  if (!named && reserve.overwrite) return invalid("a block is immutable");
  if (reserve.replicas < 1 || reserve.replicas > kMaxReplicas)
    return invalid("replicas is {}; give 1 to {}", reserve.replicas, kMaxReplicas);
  if (pool_ == nullptr && reserve.replicas > 1) {
    return invalid("replicas is {}, but one node keeps one copy; give 1, or start a cluster",
                   reserve.replicas);
  }
  if (const std::size_t nodes = reserve.replicas > 1 ? pool_->site().peers.view()->size() : 1;
      nodes < reserve.replicas) {
    return fail(Code::kUnavailable,
                "replicas is {}, but the cluster has {} node(s); give fewer, or add a node",
                reserve.replicas, nodes);
  }
  for (const wire::Reserve::Item& item : reserve.items) {
    TIFFIN_TRY(check_key(item.key));
    if (item.parent.size() > (named ? 0 : kMaxKeyBytes)) return invalid("the parent is not valid");
    if (item.size == 0 || item.size > desk_.capacity()) return invalid("the size is not valid");
  }
  return check_quota(reserve);
}

// A put that can never fit in the quota fails at once instead of blocking.
Status Writes::check_quota(const wire::Reserve& reserve) const {
  const std::uint64_t quota = desk_.store().quota_of(reserve.scope.space);
  if (quota == 0) return {};
  std::uint64_t bytes = 0;
  for (const wire::Reserve::Item& item : reserve.items) {
    bytes = (reserve.atomic ? bytes : 0) + footprint(item.size);
    if (bytes <= quota) continue;
    return invalid(
        "'{}'{} needs {}, but namespace '{}' has a quota of {}; split it, or raise --quota",
        printable(item.key), reserve.atomic ? " with its group" : "", format_size(bytes),
        printable(reserve.scope.space), format_size(quota));
  }
  return {};
}

bool Writes::try_answer(RequestId request, const wire::Reserve& reserve, Time came) {
  const auto has_no_room = [](const auto& item) { return item.outcome == Outcome::kNoRoom; };
  wire::Grants grants{std::vector<wire::Grants::Item>(reserve.items.size())};
  std::vector<store::Slot> slots;
  const std::uint64_t group_bytes = reserve.atomic ? footprint_of(reserve) : 0;
  bool room_is_coming =
      pool_ != nullptr && group_bytes > 0 && pool_->spiller().holds_back(group_bytes, 0);
  if (!room_is_coming &&
      (!reserve.atomic || desk_.store().may_fit(reserve.scope.space, group_bytes)))
    room_is_coming = grant(reserve, grants, slots);
  if (reserve.atomic && std::ranges::any_of(grants.items, has_no_room)) {
    // Two atomic puts that each kept a part could deadlock.
    abort(std::exchange(slots, {}));
    std::ranges::fill(grants.items, wire::Grants::Item{});
  }
  if (!grants.items.empty() && std::ranges::all_of(grants.items, has_no_room)) {
    // Even a put that does not wait for space blocks if space is about to be freed.
    if (room_is_coming || desk_.store().disk().writes().backlog_bytes() > 0) return false;
    const std::uint64_t first = reserve.atomic ? group_bytes : reserve.items[0].size;
    const bool is_making_way =
        pool_ != nullptr && pool_->spiller().make_way(first, footprint_of(reserve) - first, came);
    if (is_making_way || reserve.wait || desk_.sends().hold_up(came)) return false;
  }

  if (!slots.empty()) {
    cluster::Put put{std::string(reserve.scope.space),
                     reserve.scope.kind,
                     std::move(slots),
                     reserve.pin,
                     reserve.overwrite,
                     reserve.atomic,
                     reserve.wait,
                     reserve.replicas};
    const bool is_remote = is_on_network(request.first);
    auto reservation = std::make_shared<Reservation>(desk_, std::move(put), is_remote);
    reservation->is_filled_by_gpu = reserve.is_filled_by_gpu && !is_remote;
    reservations_[request] = std::move(reservation);
  }
  mailbox_.answer(request, grants);
  return true;
}

bool Writes::grant(const wire::Reserve& reserve, wire::Grants& grants,
                   std::vector<store::Slot>& slots) {
  // All parents are protected before anything is reserved: a prompt has a chain for each layer
  // group, and one chain must not grow by evicting another.
  store::Store::Spared parents(desk_.store());
  std::uint64_t ahead = 0;
  for (const wire::Reserve::Item& item : reserve.items) {
    if (!item.parent.empty()) parents.add(reserve.scope, item.parent);
    ahead += item.size;
  }
  std::uint64_t too_large =
      desk_.store().disk().writes().is_backlog_full() ? 0 : desk_.capacity() + 1;
  bool held_back = false;
  // A later write of the same key, or a later block of a chain, must not overtake a deferred one.
  std::unordered_set<std::string_view> put_off;
  for (std::size_t position = 0; position < reserve.items.size(); ++position) {
    const wire::Reserve::Item& item = reserve.items[position];
    ahead -= item.size;
    if (has_value(reserve, item.key) && desk_.store().touch(reserve.scope, item.key)) {
      grants.items[position].outcome = Outcome::kNo;
      continue;
    }
    const bool starved = reserve.starved || !put_off.empty();
    if (item.size < too_large && !put_off.contains(item.key) && (item.parent.empty() || !starved)) {
      const bool spills =
          pool_ != nullptr && !reserve.atomic && pool_->spiller().holds_back(item.size, ahead);
      const store::Slot slot = spills
                                   ? store::kNoSlot
                                   : desk_.store().reserve(reserve.scope, item.key, item.parent,
                                                           item.size, reserve.preferred_numa_node);
      if (slot != store::kNoSlot) {
        slots.push_back(slot);
        grants.items[position] = {Outcome::kYes, desk_.store().offset_of(slot)};
        continue;
      }
      held_back = held_back || spills;
      too_large = item.size;
    }
    put_off.insert(item.key);
  }
  return held_back;
}

// A fenced node cannot tell whether its named key is current, so the commit decides.
bool Writes::has_value(const wire::Reserve& reserve, std::string_view key) {
  return !reserve.overwrite && desk_.store().contains(reserve.scope, key) &&
         (reserve.scope.kind == KeyKind::kBlock || desk_.names_are_valid());
}

std::uint64_t Writes::footprint_of(const wire::Reserve& reserve) {
  std::uint64_t bytes = 0;
  for (const wire::Reserve::Item& item : reserve.items) {
    if (!has_value(reserve, item.key)) bytes += footprint(item.size);
  }
  return bytes;
}

void Writes::abort(const std::vector<store::Slot>& slots) {
  for (const store::Slot slot : slots) desk_.store().abort(slot);
}

void Writes::unpark_if(const std::function<bool(const Parked&)>& condition) {
  parked_.remove_if([&](const Parked& parked) {
    if (!condition(parked)) return false;
    parked_bytes_ -= parked.body.size();
    return true;
  });
}

}  // namespace tiffin::node

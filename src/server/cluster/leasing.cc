#include "server/cluster/leasing.h"

#include <algorithm>

#include "server/cluster/survey.h"
#include "util/random.h"

namespace tiffin::cluster {

using store::Leases;

Leasing::Leasing(const Site& site) : site_(site), last_id_(random_word() >> 2U) {
  site.peers.on<Hold>([this](const Hold& request) { return hold(request); });
  site.peers.on<Unhold>([this](const Unhold& request) { return unhold(request); });
}

Result<LeaseId> Leasing::open(Origin origin, std::uint64_t ttl_ms) {
  if (const auto known = by_origin_.find(origin); known != by_origin_.end()) return known->second;
  if (leases_.size() >= Leases::kMaxLeases) {
    const Time now = Clock::now();
    std::erase_if(leases_, [&](const auto& entry) TIFFIN_REQUIRES(store_mutex) {
      return entry.second.until <= now && by_origin_.erase(entry.second.origin) > 0;
    });
    if (leases_.size() >= Leases::kMaxLeases) return Leases::at_bound();
  }
  const LeaseId id{++last_id_};
  leases_[id] = {origin, Leases::end_of(ttl_ms), {}};
  return by_origin_[origin] = id;
}

Result<wire::Outcomes> Leasing::take(LeaseId id, const wire::Lease& request, const Time& until) {
  std::vector<Outcome> outcomes(request.keys.keys.size(), Outcome::kNo);
  TIFFIN_TRY(site_.peers.persist(until, [&](const View& view) -> Status {
    TIFFIN_TRY(site_.check_fence(request.keys.scope));
    TIFFIN_TRY(take_here(id, request, outcomes));
    return take_elsewhere(view, id, request, outcomes, until);
  }));
  const StoreLock lock(site_.desk);
  for (std::size_t row = 0; row < outcomes.size(); ++row) {
    if (outcomes[row] != Outcome::kNo) continue;
    site_.desk.store().count(
        site_.desk.objects().why_absent(request.keys.scope, request.keys.keys[row]), {.keys = 1});
  }
  return wire::Outcomes{outcomes, id};
}

Status Leasing::take_here(LeaseId id, const wire::Lease& request, std::span<Outcome> outcomes) {
  const StoreLock lock(site_.desk);
  const auto lease = leases_.find(id);
  if (lease == leases_.end()) return Error{Code::kCancelled, "the lease has ended"};
  store::Store& store = site_.desk.store();
  const LeaseId here =
      store.leases().open(lease->second.origin, lease->second.until, outcomes.size());
  if (here == LeaseId::kNone) return Leases::at_bound();
  for (std::size_t row = 0; row < outcomes.size(); ++row) {
    const std::string_view key = request.keys.keys[row];
    if (outcomes[row] == Outcome::kYes || !store.contains(request.keys.scope, key)) continue;
    store.lease(here, request.keys.scope, key, request.read_ahead);
    outcomes[row] = Outcome::kYes;
  }
  store.leases().end_if_empty(here);
  site_.desk.bell().ring();
  return {};
}

Status Leasing::take_elsewhere(const View& view, LeaseId id, const wire::Lease& request,
                               std::span<Outcome> outcomes, const Time& until) {
  Rows missing = all_rows(outcomes.size());
  std::erase_if(missing, [&](std::size_t row) { return outcomes[row] == Outcome::kYes; });
  if (missing.empty()) return {};
  const wire::Keys keys = keys_at(request.keys, missing);
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  Survey survey(site_.peers, view, keys, digests, {}, until);
  TIFFIN_TRY(survey.run());
  Shares shares;
  for (std::size_t row = 0; row < missing.size(); ++row) {
    TIFFIN_TRY(survey[row].doubt);
    if (!survey[row].holders.empty()) shares[survey[row].holders[0].seat].push_back(row);
  }
  return fan_out(shares, [&](Seat holder, const Rows& rows) -> Status {
    std::vector<Outcome> held;
    TIFFIN_TRY(ask_to_hold(view, holder,
                           {{}, keys_at(keys, rows), id, request.ttl_ms, request.read_ahead}, held,
                           until));
    const StoreLock lock(site_.desk);
    for (std::size_t at = 0; at < rows.size(); ++at) {
      if (held[at] != Outcome::kYes) continue;
      outcomes[missing[rows[at]]] = Outcome::kYes;
      site_.desk.store().count(index::Fate::kRemote, {1, survey[rows[at]].holders[0].facts.size});
    }
    if (std::ranges::count(held, Outcome::kYes) == std::ssize(held)) return {};
    return fail(Code::kUnavailable, "a key keeps moving between nodes; try again");
  });
}

// The node is recorded even if the call fails, since the call may have taken effect. If the lease
// has ended meanwhile, a release is queued at once.
Status Leasing::ask_to_hold(const View& view, Seat seat, const Hold& request,
                            std::vector<Outcome>& outcomes, const Time& until) {
  auto answer =
      site_.peers.ask_each(view, seat, request, request.keys.keys.size(), Limit::brief(until));
  const std::uint64_t holder = view.members[seat].incarnation;
  const StoreLock lock(site_.desk);
  if (const auto lease = leases_.find(request.lease); lease != leases_.end()) {
    lease->second.holders.insert(holder);
  } else {
    endings_[holder].push_back({request.lease, Leases::end_of(request.ttl_ms)});
    chore_.wake();
  }
  if (!answer.ok()) return answer.error();
  outcomes = std::move(*answer);
  return {};
}

bool Leasing::end(LeaseId id, const wire::Keys& keys) {
  const auto found = leases_.find(id);
  if (found == leases_.end()) return false;
  const Lease& lease = found->second;
  site_.desk.store().end_lease(site_.desk.store().leases().find(lease.origin), keys.scope,
                               keys.keys);
  const bool tells_others = !lease.holders.empty();
  for (const std::uint64_t holder : lease.holders) {
    if (!keys.keys.empty() && endings_[holder].size() >= kMaxEndings) continue;
    endings_[holder].push_back({id,
                                lease.until,
                                std::string(keys.scope.space),
                                keys.scope.kind,
                                {keys.keys.begin(), keys.keys.end()}});
  }
  if (tells_others) ++endings_queued_, chore_.wake();
  if (keys.keys.empty()) {
    by_origin_.erase(lease.origin);
    leases_.erase(found);
  }
  return tells_others;
}

void Leasing::end(Origin origin) {
  if (const auto known = by_origin_.find(origin); known != by_origin_.end()) end(known->second, {});
}

void Leasing::end_all_of(std::uint64_t session) {
  for (auto next = by_origin_.lower_bound({session, 0});
       next != by_origin_.end() && next->first.first == session;) {
    end((next++)->second, {});
  }
}

void Leasing::await_endings(const Time& until) {
  StoreLock lock(site_.desk);
  for (const std::uint64_t queued = endings_queued_;
       endings_sent_ < queued && site_.desk.await_change(until);) {
  }
}

// A release that fails is retried until the lease would have expired.
Time Leasing::send_endings() {
  StoreLock lock(site_.desk);
  auto endings = std::exchange(endings_, {});
  const std::uint64_t queued = endings_queued_;
  lock.unlock();
  const ViewPtr view = site_.peers.view();
  Shares holders;
  for (const auto& [holder, some] : endings) {
    if (const std::optional<Seat> seat = view->seat_of(holder)) holders[*seat];
  }
  static_cast<void>(fan_out(holders, [&](Seat seat, const Rows& /*rows*/) -> Status {
    bool is_well = site_.peers.health(*view, seat) == net::Health::kWell;
    std::erase_if(endings.at(view->members[seat].incarnation), [&](const Ending& ending) {
      if (ending.until <= Clock::now()) return true;
      const Unhold request{
          {}, {{ending.space, ending.kind}, {ending.keys.begin(), ending.keys.end()}}, ending.id};
      return is_well =
                 is_well && site_.peers.ask(*view, seat, request, {Clock::now() + kBrief}).ok();
    });
    return {};
  }));
  lock.lock();
  for (const auto& [seat, rows] : holders) {
    const std::uint64_t holder = view->members[seat].incarnation;
    for (Ending& ending : endings[holder]) endings_[holder].push_back(std::move(ending));
  }
  endings_sent_ = queued;
  site_.desk.announce_change();
  return endings_.empty() ? Time::max() : Clock::now() + kBrief;
}

Result<wire::Outcomes> Leasing::hold(const Hold& request) const {
  const StoreLock lock(site_.desk);
  TIFFIN_TRY(site_.check_fence(request.keys.scope));
  store::Store& store = site_.desk.store();
  const LeaseId id =
      store.leases().open({request.envelope.from, static_cast<std::uint64_t>(request.lease)},
                          Leases::end_of(request.ttl_ms), request.keys.keys.size());
  if (id == LeaseId::kNone) return Leases::at_bound();
  wire::Outcomes reply;
  for (const std::string_view key : request.keys.keys) {
    const Slot slot = store.objects().find(request.keys.scope, key);
    if (slot != store::kNoSlot) store.lease(id, slot, request.read_ahead);
    reply.outcomes.push_back(slot != store::kNoSlot ? Outcome::kYes : Outcome::kNo);
  }
  store.leases().end_if_empty(id);
  site_.desk.bell().ring();
  return reply;
}

Result<wire::Number> Leasing::unhold(const Unhold& request) const {
  const StoreLock lock(site_.desk);
  store::Store& store = site_.desk.store();
  store.end_lease(
      store.leases().find({request.envelope.from, static_cast<std::uint64_t>(request.lease)}),
      request.keys.scope, request.keys.keys);
  site_.desk.bell().ring();
  return wire::Number{};
}

}  // namespace tiffin::cluster

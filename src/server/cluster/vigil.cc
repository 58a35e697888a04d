#include "server/cluster/vigil.h"

#include <algorithm>

#include "server/cluster/survey.h"

namespace tiffin::cluster {
namespace {

// A named key is claimed just before it is stored, so the first poll may come too early.
constexpr std::chrono::microseconds kFirstPause{100};
// Polling at this interval renews the watch, and makes up for a lost notification.
constexpr std::chrono::seconds kLongestPause{1};

}  // namespace

Vigil::Vigil(const Site& site) : site_(site) {
  site.peers.on<Wake>([this](const Wake& request) -> Result<wire::Number> {
    wake(std::vector<Digest>(request.digests.begin(), request.digests.end()));
    return wire::Number{};
  });
}

Status Vigil::start(std::function<void(Id)> on_found) {
  on_found_ = std::move(on_found);
  TIFFIN_TRY(looker_.start("tiffin-watch", [this] { return look(); }));
  return herald_.start("tiffin-notify", [this] { return send_wakes(); });
}

void Vigil::stop() {
  looker_.stop();
  herald_.stop();
}

Status Vigil::add(Id id, const wire::Wait& wait) {
  TIFFIN_TRY(check_namespace(wait.scope.space));
  TIFFIN_TRY(check_key(wait.key));
  const std::scoped_lock lock(mutex_);
  if (waiters_.size() >= kMaxWaits) {
    return fail(Code::kUnavailable, "{} calls wait for keys already; try again later", kMaxWaits);
  }
  waiters_[id] = {std::string(wait.scope.space),   wait.scope.kind, std::string(wait.key),
                  digest_of(wait.scope, wait.key), Time(),          kFirstPause};
  looker_.wake();
  return {};
}

void Vigil::cancel(Id id) {
  const std::scoped_lock lock(mutex_);
  waiters_.erase(id);
}

void Vigil::end_session(std::uint64_t session) {
  const std::scoped_lock lock(mutex_);
  waiters_.erase(waiters_.lower_bound({session, 0}), waiters_.lower_bound({session + 1, 0}));
}

std::size_t Vigil::count() {
  const std::scoped_lock lock(mutex_);
  return waiters_.size();
}

void Vigil::wake(std::span<const Digest> digests) {
  const std::scoped_lock lock(mutex_);
  if (waiters_.empty()) return;
  all_woken_ = all_woken_ || woken_.size() > kMaxWaits;
  if (!all_woken_) woken_.insert(digests.begin(), digests.end());
  looker_.wake();
}

void Vigil::wake_all() {
  const std::scoped_lock lock(mutex_);
  all_woken_ = true;
  looker_.wake();
}

void Vigil::send_wake(std::uint64_t watcher, const Digest& digest) {
  const std::scoped_lock lock(mutex_);
  std::vector<WireDigest>& digests = wakes_[watcher];
  if (digests.size() < wire::kMaxListItems) digests.push_back({digest});
  herald_.wake();
}

Time Vigil::look() {
  std::map<std::pair<std::string, KeyKind>, Due> by_scope;
  Time next = Time::max();
  {
    const std::scoped_lock lock(mutex_);
    const Time now = Clock::now();
    for (auto& [id, waiter] : waiters_) {
      if (all_woken_ || woken_.contains(waiter.digest))
        waiter.due = now, waiter.pause = kFirstPause;
      if (waiter.due <= now) by_scope[{waiter.space, waiter.kind}].emplace_back(id, waiter);
      next = std::min(next, waiter.due);
    }
    woken_.clear();
    all_woken_ = false;
  }
  for (const auto& [scope, due] : by_scope) {
    for (std::size_t at = 0; at < due.size(); at += wire::kMaxListItems) {
      look(std::span(due).subspan(at, std::min(wire::kMaxListItems, due.size() - at)));
    }
  }
  return next;
}

void Vigil::look(std::span<const Due::value_type> due) {
  wire::Keys keys{{due[0].second.space, due[0].second.kind}, {}};
  std::vector<Digest> digests;
  for (const auto& [id, waiter] : due) {
    keys.keys.emplace_back(waiter.key);
    digests.push_back(waiter.digest);
  }
  const ViewPtr view = site_.peers.view();
  const Time until = Clock::now() + (3 * kBrief);
  Survey survey(site_.peers, *view, keys, digests, {.watch = true}, until);
  const bool looked = site_.check_fence(keys.scope).ok() && survey.run().ok();
  for (std::size_t row = 0; row < due.size(); ++row) {
    std::unique_lock lock(mutex_);
    const auto waiter = waiters_.find(due[row].first);
    if (waiter == waiters_.end()) continue;
    if (looked && !survey[row].holders.empty()) {
      waiters_.erase(waiter);
      lock.unlock();
      on_found_(due[row].first);
      continue;
    }
    const bool is_near = !looked || survey[row].pending || !survey[row].doubt.ok();
    Clock::duration& pause = waiter->second.pause;
    pause = is_near ? std::min<Clock::duration>(2 * pause, kLongestPause) : kFirstPause;
    waiter->second.due = Clock::now() + (is_near ? pause : kLongestPause);
  }
}

Time Vigil::send_wakes() {
  std::unique_lock lock(mutex_);
  const auto wakes = std::exchange(wakes_, {});
  lock.unlock();
  const ViewPtr view = site_.peers.view();
  Shares watchers;
  for (const auto& [watcher, digests] : wakes) {
    const std::optional<Seat> seat = view->seat_of(watcher);
    if (seat && site_.peers.health(*view, *seat) == net::Health::kWell) watchers[*seat];
  }
  static_cast<void>(fan_out(watchers, [&](Seat seat, const Rows& /*rows*/) -> Status {
    const Wake request{.digests = wakes.at(view->members[seat].incarnation)};
    TIFFIN_TRY(site_.peers.ask(*view, seat, request, {Clock::now() + kBrief}));
    return {};
  }));
  return Time::max();
}

}  // namespace tiffin::cluster

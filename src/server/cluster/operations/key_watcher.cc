#include "server/cluster/operations/key_watcher.h"

#include <algorithm>

#include "server/cluster/directory/location_query.h"

namespace tiffin::cluster {
namespace {

// A named key is claimed just before it is stored, so the first poll may come too early.
constexpr std::chrono::microseconds kMinPollDelay{100};
// Polling at this interval renews the watch, and makes up for a lost notification.
constexpr std::chrono::seconds kMaxPollDelay{1};

}  // namespace

KeyWatcher::KeyWatcher(const ClusterContext& context) : context_(context) {
  context.peers.register_handler<WatchNotification>(
      [this](const WatchNotification& request) -> Result<wire::NumberReply> {
        wake(std::vector<Digest>(request.digests.begin(), request.digests.end()));
        return wire::NumberReply{};
      });
}

Status KeyWatcher::start(std::function<void(Id)> on_found) {
  on_found_ = std::move(on_found);
  TIFFIN_TRY(poller_.start("tiffin-watch", [this] { return poll(); }));
  return notifier_.start("tiffin-notify", [this] { return send_notifications(); });
}

void KeyWatcher::stop() {
  poller_.stop();
  notifier_.stop();
}

Status KeyWatcher::add(Id id, const wire::Wait& wait) {
  TIFFIN_TRY(check_namespace(wait.scope.namespace_name));
  TIFFIN_TRY(check_key(wait.key));
  const std::scoped_lock lock(mutex_);
  if (waiters_.size() >= kMaxWaits) {
    return fail(Code::kUnavailable, "{} calls wait for keys already; try again later", kMaxWaits);
  }
  waiters_[id] = {std::string(wait.scope.namespace_name), wait.scope.kind, std::string(wait.key),
                  digest_of(wait.scope, wait.key),        Time(),          kMinPollDelay};
  poller_.wake();
  return {};
}

void KeyWatcher::cancel(Id id) {
  const std::scoped_lock lock(mutex_);
  waiters_.erase(id);
}

void KeyWatcher::end_session(std::uint64_t session) {
  const std::scoped_lock lock(mutex_);
  waiters_.erase(waiters_.lower_bound({session, 0}), waiters_.lower_bound({session + 1, 0}));
}

std::size_t KeyWatcher::count() {
  const std::scoped_lock lock(mutex_);
  return waiters_.size();
}

void KeyWatcher::wake(std::span<const Digest> digests) {
  const std::scoped_lock lock(mutex_);
  if (waiters_.empty()) return;
  all_woken_ = all_woken_ || woken_.size() > kMaxWaits;
  if (!all_woken_) woken_.insert(digests.begin(), digests.end());
  poller_.wake();
}

void KeyWatcher::wake_all() {
  const std::scoped_lock lock(mutex_);
  all_woken_ = true;
  poller_.wake();
}

void KeyWatcher::queue_notification(std::uint64_t watcher, const Digest& digest) {
  const std::scoped_lock lock(mutex_);
  std::vector<WireDigest>& digests = notifications_[watcher];
  if (digests.size() < wire::kMaxListItems) digests.push_back({digest});
  notifier_.wake();
}

Time KeyWatcher::poll() {
  std::map<std::pair<std::string, KeyKind>, Due> by_scope;
  Time next = Time::max();
  {
    const std::scoped_lock lock(mutex_);
    const Time now = Clock::now();
    for (auto& [id, waiter] : waiters_) {
      if (all_woken_ || woken_.contains(waiter.digest))
        waiter.due = now, waiter.delay = kMinPollDelay;
      if (waiter.due <= now) by_scope[{waiter.ns, waiter.kind}].emplace_back(id, waiter);
      next = std::min(next, waiter.due);
    }
    woken_.clear();
    all_woken_ = false;
  }
  for (const auto& [scope, due] : by_scope) {
    for (std::size_t i = 0; i < due.size(); i += wire::kMaxListItems) {
      poll(std::span(due).subspan(i, std::min(wire::kMaxListItems, due.size() - i)));
    }
  }
  return next;
}

void KeyWatcher::poll(std::span<const Due::value_type> due) {
  wire::Keys keys{{due[0].second.ns, due[0].second.kind}, {}};
  std::vector<Digest> digests;
  for (const auto& [id, waiter] : due) {
    keys.keys.emplace_back(waiter.key);
    digests.push_back(waiter.digest);
  }
  const ViewPtr view = context_.peers.view();
  const Time deadline = Clock::now() + (3 * kShortTimeout);
  LocationQuery query(context_.peers, *view, keys, digests, {.watch = true}, deadline);
  const bool queried = context_.check_fence(keys.scope).ok() && query.run().ok();
  for (std::size_t index = 0; index < due.size(); ++index) {
    std::unique_lock lock(mutex_);
    const auto waiter = waiters_.find(due[index].first);
    if (waiter == waiters_.end()) continue;
    if (queried && !query[index].replicas.empty()) {
      waiters_.erase(waiter);
      lock.unlock();
      on_found_(due[index].first);
      continue;
    }
    const bool may_appear_soon = !queried || query[index].pending || !query[index].error.ok();
    Clock::duration& delay = waiter->second.delay;
    delay = may_appear_soon ? std::min<Clock::duration>(2 * delay, kMaxPollDelay) : kMinPollDelay;
    waiter->second.due = Clock::now() + (may_appear_soon ? delay : kMaxPollDelay);
  }
}

Time KeyWatcher::send_notifications() {
  std::unique_lock lock(mutex_);
  const auto notifications = std::exchange(notifications_, {});
  lock.unlock();
  const ViewPtr view = context_.peers.view();
  KeysByNode watchers;
  for (const auto& [watcher, digests] : notifications) {
    const std::optional<NodeIndex> node_index = view->index_of(watcher);
    if (node_index && context_.peers.is_healthy(*view, *node_index)) watchers[*node_index];
  }
  static_cast<void>(fan_out(watchers, [&](NodeIndex node_index) -> Status {
    const WatchNotification request{.digests =
                                        notifications.at(view->members[node_index].incarnation)};
    TIFFIN_TRY(context_.peers.call(*view, node_index, request, {Clock::now() + kShortTimeout}));
    return {};
  }));
  return Time::max();
}

}  // namespace tiffin::cluster

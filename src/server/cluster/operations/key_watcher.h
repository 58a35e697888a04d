// KeyWatcher serves clients that wait for a key that any node may store. It sets a watch at the
// key's directory node, which notifies this node when the key gets a location record.
#pragma once

#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

// Thread-safe.
class KeyWatcher {
 public:
  static constexpr std::size_t kMaxWaits = 65536;
  // A session id and a request id.
  using Id = std::pair<std::uint64_t, std::uint64_t>;

  explicit KeyWatcher(const ClusterContext& context);

  // `on_found` is called with no lock held.
  Status start(std::function<void(Id)> on_found);
  void stop();

  Status add(Id id, const wire::Wait& wait);
  void cancel(Id id);
  void end_session(std::uint64_t session);
  std::size_t count();

  // Polls again for these keys, which may exist now.
  void wake(std::span<const Digest> digests);
  void wake_all();
  // Queues a WatchNotification, when this node acts as a directory node.
  void queue_notification(std::uint64_t watcher, const Digest& digest);

 private:
  struct Waiter {
    std::string ns;
    KeyKind kind;
    std::string key;
    Digest digest;
    Time due;
    Clock::duration delay;
  };
  using Due = std::vector<std::pair<Id, Waiter>>;

  Time poll();
  void poll(std::span<const Due::value_type> due);
  Time send_notifications();

  ClusterContext context_;
  std::function<void(Id)> on_found_;
  std::mutex mutex_;  // Guards the next four members.
  std::map<Id, Waiter> waiters_;
  std::unordered_set<Digest, Digest::Hash> woken_;
  bool all_woken_ = false;
  std::map<std::uint64_t, std::vector<WireDigest>> notifications_;  // By watcher incarnation.
  PeriodicThread poller_;
  PeriodicThread notifier_;
};

}  // namespace tiffin::cluster

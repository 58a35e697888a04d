// Clients that wait for a key that any node may store. The key's home wakes this node.
#pragma once

#include "server/cluster/site.h"

namespace tiffin::cluster {

// For any thread.
class Vigil {
 public:
  static constexpr std::size_t kMaxWaits = 65536;
  // A session and its request.
  using Id = std::pair<std::uint64_t, std::uint64_t>;

  explicit Vigil(const Site& site);

  // `on_found` is called with no lock held.
  Status start(std::function<void(Id)> on_found);
  void stop();

  Status add(Id id, const wire::Wait& wait);
  void cancel(Id id);
  void end_session(std::uint64_t session);
  std::size_t count();

  // These keys may be there now.
  void wake(std::span<const Digest> digests);
  void wake_all();
  // As a home: tells another node the same.
  void send_wake(std::uint64_t watcher, const Digest& digest);

 private:
  struct Waiter {
    std::string space;
    KeyKind kind;
    std::string key;
    Digest digest;
    Time due;
    Clock::duration pause;
  };
  using Due = std::vector<std::pair<Id, Waiter>>;

  Time look();
  void look(std::span<const Due::value_type> due);
  Time send_wakes();

  Site site_;
  std::function<void(Id)> on_found_;
  std::mutex mutex_;  // Guards the next four.
  std::map<Id, Waiter> waiters_;
  std::unordered_set<Digest, Digest::Hash> woken_;
  bool all_woken_ = false;
  std::map<std::uint64_t, std::vector<WireDigest>> wakes_;  // By watcher.
  Chore looker_;
  Chore herald_;
};

}  // namespace tiffin::cluster

// Tracks the cluster's nodes, which Mooncake calls segments, and one client's connections to them.
// Any node can serve any call.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "apps/mooncake/settings.h"
#include "server/membership/membership_store.h"
#include "util/periodic_thread.h"

namespace tiffin::mooncake {

// One node. It is local if this process can reach it through shared memory. Thread-safe.
class Segment {
 public:
  // Tries shared memory at once. A connection over the network is made on first use.
  Segment(membership::Member member, const Settings& settings);

  const membership::Member& member() const { return member_; }
  bool is_local() const { return local_client_.has_value(); }
  // Requires is_local().
  const Client& local_client() const { return local_client_.value(); }
  Result<Client> client();
  void close();

 private:
  Result<Client> connect(const std::string& address) const;

  const membership::Member member_;
  const ClientOptions options_;
  const std::string namespace_name_;
  std::optional<Client> local_client_;
  std::mutex mutex_;
  std::optional<Client> remote_client_;
};

// An immutable snapshot of the cluster's segments.
struct ClusterView {
  // Returns the segments that can hold a batch's `largest` value, with the best for its `bytes`
  // first. `replica_node` is the address of the node that already has the keys, or empty.
  std::vector<Segment*> choose(const Config& config, std::string_view replica_node,
                               std::uint64_t bytes, std::uint64_t largest) const;
  std::uint64_t largest_segment() const;
  bool has_segment(std::string_view name) const;

  std::vector<std::shared_ptr<Segment>> segments;  // The local ones come first.
  std::size_t local_count = 0;
  std::size_t node_count = 0;
  bool has_offline_disk = false;  // A disk's client has stopped, and its keys may come back.
};

using ViewPtr = std::shared_ptr<const ClusterView>;

// Keeps one process's ClusterView up to date by polling the membership. Thread-safe.
class SegmentWatcher {
 public:
  // `settings` must outlive this object.
  explicit SegmentWatcher(const Settings& settings) : settings_(settings) {}

  // Returns the cached view, which is up to a second old. An empty view is refreshed first.
  Result<ViewPtr> current();
  Result<ViewPtr> refresh();
  // Like refresh(), but returns the cached view if the last refresh failed, to avoid another wait.
  Result<ViewPtr> refresh_if_reachable() { return last_refresh_failed_ ? current() : refresh(); }
  // Listing keys misses offline disks, so a removal by listing calls this. When such a disk
  // returns, it empties the namespace if `removes_all`, and otherwise serves none of its keys.
  Status invalidate_offline_disks(bool removes_all);
  void close();

 private:
  Status start();
  Result<ViewPtr> read_membership();
  Result<ViewPtr> read_attached_node();
  ViewPtr cached() const;

  const Settings& settings_;
  std::timed_mutex refresh_mutex_;  // Guards the next three.
  std::unique_ptr<membership::MembershipStore> membership_;
  std::int64_t revision_ = 0;
  bool closed_ = false;
  std::atomic<bool> last_refresh_failed_ = false;
  mutable std::mutex mutex_;
  ViewPtr view_;
  PeriodicThread poller_;
};

}  // namespace tiffin::mooncake

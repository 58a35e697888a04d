// ClusterLeases lets clients lease keys on any node. It leases one replica of each key, in this
// node's name, so that the lease also ends if this node leaves the cluster.
#pragma once

#include <set>

#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

class ClusterLeases {
 public:
  using Origin = store::Leases::Origin;

  struct Replica {
    std::uint64_t node = 0;  // An incarnation.
    std::uint64_t size = 0;  // 0 if there is no replica.
  };
  using Replicas = std::vector<Replica>;

  explicit ClusterLeases(const ClusterContext& context);

  Status start() {
    return thread_.start("tiffin-release", [this] { return send_releases(); });
  }
  void stop() { thread_.stop(); }

  // Returns the replica that was leased for each key. `hints` is empty, or has a replica to try
  // first for each key, which saves the lookup. The request may have more keys than fit in a frame.
  Result<Replicas> acquire(LeaseId id, const wire::Lease& request, const Replicas& hints,
                           const Time& deadline);
  // Returns when the releases so far have been sent or have timed out, or at the deadline.
  void await_releases(const Time& deadline);

  Result<LeaseId> open(Origin origin, std::uint64_t ttl_ms) TIFFIN_REQUIRES(store_mutex);
  // With no keys, ends the whole lease. Returns true if releases were queued for other nodes.
  bool end(LeaseId id, const wire::Keys& keys) TIFFIN_REQUIRES(store_mutex);
  void end(Origin origin) TIFFIN_REQUIRES(store_mutex);
  void end_all_of(std::uint64_t session) TIFFIN_REQUIRES(store_mutex);

 private:
  // With more queued releases for one node, keys stay leased until their whole lease ends.
  static constexpr std::size_t kMaxQueuedReleases = 4096;

  struct Lease {
    Origin origin;
    Time expiry;
    std::set<std::uint64_t> replica_nodes;  // The other nodes, by incarnation.
  };
  // One call of acquire().
  struct Acquisition {
    KeyIndices missing() const;

    LeaseId id;
    const wire::Lease& request;
    const Time& deadline;
    Replicas leased;
  };
  struct Release {
    LeaseId id;
    Time expiry;
    std::string ns;
    KeyKind kind = KeyKind::kNamed;
    std::vector<std::string> keys;
  };

  Status acquire_locally(std::uint64_t incarnation, Acquisition& acquisition);
  Status acquire_after_lookup(const View& view, Acquisition& acquisition);
  Status acquire_at(const View& view, const Replicas& candidates, Acquisition& acquisition);
  Result<std::vector<Outcome>> call_acquire(const View& view, NodeIndex node_index,
                                            const AcquireLease& request, const RpcOptions& rpc);
  void count_misses(const Acquisition& acquisition) const;
  Time send_releases();
  Result<wire::Outcomes> handle_acquire(const AcquireLease& request) const;
  Result<wire::NumberReply> handle_release(const ReleaseLease& request) const;

  ClusterContext context_;
  std::map<LeaseId, Lease> leases_ TIFFIN_GUARDED_BY(store_mutex);
  std::map<Origin, LeaseId> by_origin_ TIFFIN_GUARDED_BY(store_mutex);
  // The queued releases, by the incarnation that they go to.
  std::map<std::uint64_t, std::vector<Release>> releases_ TIFFIN_GUARDED_BY(store_mutex);
  std::uint64_t releases_queued_ TIFFIN_GUARDED_BY(store_mutex) = 0;
  std::uint64_t releases_sent_ TIFFIN_GUARDED_BY(store_mutex) = 0;
  PeriodicThread thread_;
};

}  // namespace tiffin::cluster

// ClusterMember owns the components that make a node a member of a cluster. Start reading here.
//
// There is no master. A value stays on the node that it was put through, and on any further replica
// nodes. Two directory nodes, chosen by hashing the key, record where it is. Each folder uses only
// those above it in this list:
// - common/: views, key placement, and the RPCs between members.
// - membership/: registration in etcd, the membership lease, and the writes that offline nodes
//   miss.
// - directory/: location records, and the queries that find a key's replicas.
// - replication/: the local replicas, and how they are published, copied, moved and repaired.
// - operations/: the clients' calls, such as put, remove, locate, lease and wait.
// docs/operations/consistency.md states the guarantees.
#pragma once

#include "server/cluster/directory/directory.h"
#include "server/cluster/membership/invalidation_check.h"
#include "server/cluster/operations/cluster_leases.h"
#include "server/cluster/operations/key_watcher.h"
#include "server/cluster/operations/locator.h"
#include "server/cluster/operations/put_coordinator.h"
#include "server/cluster/operations/quota_sharing.h"
#include "server/cluster/replication/anti_entropy.h"
#include "server/cluster/replication/drainer.h"
#include "server/cluster/replication/spiller.h"
#include "util/blocking.h"

namespace tiffin::cluster {

class ClusterMember {
 public:
  static constexpr std::size_t kMaxTasks = 4096;

  // The name and the ids of `self` are filled in here.
  ClusterMember(LockedStore& locked_store, transport::ConnectionOptions connection_options,
                std::shared_ptr<membership::MembershipStore> membership_store,
                membership::Member self, const NetworkOptions& options);

  // Lets local clients use this node's KV blocks until join(). It reaches no other node meanwhile.
  // The disks must have been in a cluster.
  Status serve_before_join(store::DiskIdentity disk_identity);
  // Requires a running event loop and listener, and a prepared disk tier. `on_found` is called when
  // an awaited key appears.
  Status join(std::function<void(KeyWatcher::Id)> on_found);
  bool has_joined() const TIFFIN_REQUIRES(store_mutex) { return has_joined_; }
  // Call this before the store stops. Moves the hard pins that no local disk can keep to other
  // nodes, and returns the reason if some remain.
  Status hand_over();
  // Call this after the store has stopped. Returns when all cluster threads and tasks have ended.
  void leave();

  // Runs `task` on a fiber of its own, which leave() waits for.
  Status spawn(std::function<void()> task);

  Status serve(transport::Connection& connection, const transport::Message& message) {
    return peers_.serve(connection, message);
  }
  Result<wire::Outcomes> commit(const PendingPut& put, TimeBudget& budget);

  const ClusterContext& context() const { return context_; }
  InvalidationCheck& invalidation_check() { return invalidation_check_; }
  Locator& locator() { return locator_; }
  KeyWatcher& key_watcher() { return key_watcher_; }
  ClusterLeases& leases() { return leases_; }
  AntiEntropy& anti_entropy() { return anti_entropy_; }
  Spiller& spiller() { return spiller_; }
  Drainer& drainer() { return drainer_; }
  QuotaSharing& quota_sharing() { return quota_sharing_; }
  Stats stats() TIFFIN_REQUIRES(store_mutex);

 private:
  Status on_registered(const membership::NodeRecord& record, const std::string& cluster);
  void on_view(const View* before, const ViewPtr& now);
  void log_departure(const membership::Member& member, const View& now);
  void on_members_changed(const View& before, const View& now);

  LockedStore& locked_store_;
  std::chrono::seconds liveness_;
  std::mutex mutex_;  // Guards the next two members.
  ConditionVariable task_ended_;
  std::size_t tasks_ = 0;
  bool has_recorded_start_ = false;
  bool has_joined_ TIFFIN_GUARDED_BY(store_mutex) = false;

  // The components refer to each other, but none calls another while they are constructed.
  ClusterContext context_{locked_store_,  peers_,          membership_,
                          missed_writes_, local_replicas_, publisher_};
  Peers peers_;
  Directory directory_;
  InvalidationCheck invalidation_check_;
  MembershipManager membership_;
  MissedWriteLog missed_writes_{peers_, membership_};
  LocalReplicas local_replicas_{locked_store_, peers_, membership_, [this] { publisher_.wake(); }};
  Publisher publisher_{locked_store_, peers_, membership_, local_replicas_};
  Locator locator_{context_};
  KeyWatcher key_watcher_{context_};
  ClusterLeases leases_{context_};
  AntiEntropy anti_entropy_{context_, directory_};
  Spiller spiller_{context_};
  Drainer drainer_{context_};
  QuotaSharing quota_sharing_{context_};
};

}  // namespace tiffin::cluster

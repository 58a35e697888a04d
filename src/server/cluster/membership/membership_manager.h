// MembershipManager keeps this node registered in etcd, and keeps its view up to date.
//
// Invariant: a node serves named keys only while no other member can have removed it from its view.
// That period is its membership lease, which lasts 80% of --liveness from the start of a renewal:
// - Normally the node renews its etcd lease.
// - If etcd is unreachable or has lost the node, it needs every running member to promise not to
//   remove it (PeerLeaseRenew).
// A node that may have been removed registers under a new incarnation, and serves no named keys
// until it has recovered (rejoin_recovery.h).
#pragma once

#include <optional>

#include "server/cluster/common/peers.h"
#include "server/cluster/membership/node_records.h"
#include "util/periodic_thread.h"

namespace tiffin::cluster {

class MembershipManager {
 public:
  struct Hooks {
    // Called once etcd has the record, before this node serves. Only the first call can fail.
    std::function<Status(const membership::NodeRecord&)> on_registered;
    std::function<void(const View* before, const ViewPtr& now)> on_view;
  };
  // A pending recovery, which must finish before named keys are served again.
  struct Recovery {
    std::uint64_t incarnation;
    membership::NodeRecord record;
    Time started_at;
  };

  MembershipManager(LockedStore& locked_store, Peers& peers,
                    std::unique_ptr<membership::MembershipStore> membership_store,
                    membership::Member self, NetworkOptions options, Hooks hooks);

  // Registers this node, and returns once it has a view.
  Status join();
  // Freezes the view and sends a StopNotice, so that the others no longer need this node's replies.
  void announce_stop();
  void leave();
  // Schedules a check of etcd, because a peer seems to have a different view.
  void refresh();

  std::optional<Recovery> recovery() const;
  Status finish_recovery(const Recovery& recovery);
  bool is_etcd_unreachable() const { return etcd_unreachable_; }
  // True shortly after registration. Writes wait then, so that nodes that were removed together can
  // rejoin without missing any.
  bool has_just_registered() const;
  // Fails unless this node has a valid membership lease and has recovered.
  Status check_fence() const;

  // Fails if etcd has lost data, so that no record is changed before the loss is repaired.
  Result<membership::Snapshot> read_snapshot();
  // Fails if the record has changed since it was read, or if `is_member` is wrong about its node.
  Status update_record(const std::string& name, membership::NodeRecord record, bool is_member);

 private:
  // These run on the heartbeat thread. It never reads the membership, which can outlast a lease.
  Time heartbeat();
  void renew_through_peers(Time start);
  void extend_lease(Time start, std::uint64_t incarnation);

  // These run on the poll thread.
  Time poll();
  Status poll_once();
  Result<bool> has_changed();
  bool is_registration_valid(const membership::Snapshot& snapshot) const;
  Status register_again(const membership::Snapshot& snapshot, const LastSeen& last_seen);
  Status register_self(const membership::Snapshot& snapshot, membership::NodeRecord record,
                       bool keeps_incarnation);
  void trim_offline_records(const membership::Snapshot& snapshot);

  Result<wire::NumberReply> grant_peer_lease(const PeerLeaseRenew& request);
  Time install_view();

  LockedStore& locked_store_;
  Peers& peers_;
  const std::unique_ptr<membership::MembershipStore> membership_store_;
  const NetworkOptions options_;
  const std::chrono::milliseconds liveness_;
  const Hooks hooks_;
  std::atomic<bool> etcd_unreachable_ = false;
  // The number of the current registration. 0 while this node is not known to be registered.
  std::atomic<std::uint64_t> registration_ = 0;
  std::atomic<std::int64_t> revision_seen_ = 0;
  std::atomic<bool> must_read_ = false;
  std::atomic<bool> peers_disagree_ = false;

  // These belong to the poll thread. Only it changes `self_`, and does so under the mutex.
  membership::Member self_;
  std::uint64_t registration_count_ = 0;
  bool is_registering_ = false;  // `self_` has a new incarnation that is in no view yet.
  Status last_poll_status_;
  Time last_poll_at_;
  Time last_read_at_;

  mutable std::mutex mutex_;  // Guards the state below.
  std::shared_ptr<const membership::Snapshot> latest_;
  OwnUpdates own_updates_;               // See LastSeen.
  std::uint64_t incarnation_ = 0;        // This node's incarnation in `latest_`.
  std::int64_t recovered_revision_ = 0;  // The record's revision at the last recovery.
  std::optional<Recovery> recovery_;
  Time lease_expiry_;
  Time keep_members_until_;
  Time registered_at_;

  PeriodicThread view_thread_;  // Builds the views, which is slow for a large cluster.
  PeriodicThread poll_thread_;
  PeriodicThread heartbeat_thread_;
};

}  // namespace tiffin::cluster

// MembershipManager keeps this node registered in etcd, and keeps its view up to date.
//
// - A view is one node's copy of the list of members (view.h).
// - A registration is this node's entry in that list in etcd. It expires with an etcd lease.
// - An incarnation is a random id for one unbroken period as a member. A node takes a new one when
//   it starts, and whenever it may have been removed and so may have missed writes.
// - A node record is the entry in etcd that tracks what a node has missed (membership_store.h).
//
// Invariant: this node serves named keys only while it is certainly in every other member's view,
// since a member without it would write without it. That period is the membership lease. Each
// renewal extends it to 80% of --liveness from the renewal's start, in one of two ways:
// - Normally the node renews its etcd lease.
// - If etcd is unreachable or has lost the registration, every running member must promise to keep
//   this node in its view (PeerLeaseRenew).
// Under a new incarnation, a former member serves no named keys until it has recovered
// (rejoin_recovery.h).
#pragma once

#include <optional>

#include "server/cluster/common/peers.h"
#include "server/cluster/membership/node_records.h"
#include "server/cluster/membership/removal_notices.h"
#include "util/periodic_thread.h"

namespace tiffin::cluster {

class MembershipManager {
 public:
  struct Hooks {
    // Called for each new incarnation, once etcd has its node record and before this node serves.
    // It can fail only at start-up, when it writes to the disks, and join() then fails.
    std::function<Status(const membership::NodeRecord&)> on_registered;
    // Called after each change of view. `before` is null for the first view.
    std::function<void(const View* before, const ViewPtr& now)> on_view;
  };
  // A pending recovery, which must finish before named keys are served again.
  struct Recovery {
    std::uint64_t incarnation;
    membership::NodeRecord record;
    // Until then the node waits for the members to share its view. A member that still does not
    // has been unable to read etcd for longer than the liveness timeout.
    Time view_deadline;
    // The former members, if etcd lost its data after this node's lease had expired. Any of them
    // may have written without this node, and only its process remembers that. So the values
    // are suspect unless most of them are still running.
    std::vector<membership::Member> witnesses = {};
  };

  MembershipManager(LockedStore& locked_store, Peers& peers,
                    std::shared_ptr<membership::MembershipStore> membership_store,
                    membership::Member self, NetworkOptions options, Hooks hooks);

  // Names and registers this node, and returns once it has a view.
  Status join();
  // The first step of a shutdown. Stops updating the view, and sends each member a StopNotice, so
  // that it no longer waits for this node's replies.
  void announce_stop();
  // The last step. Ends the membership lease, and deletes the registration.
  void leave();
  // Schedules a check of etcd, because a peer seems to have a different view.
  void refresh();

  std::optional<Recovery> recovery() const;
  Status finish_recovery(const Recovery& recovery);
  bool is_etcd_unreachable() const { return etcd_unreachable_; }
  // True for a fifth of --liveness after a registration. While it is, writes that an offline node
  // would miss are delayed. An outage often removes several nodes at once, and the delay lets the
  // others rejoin before they have missed anything.
  bool has_just_registered() const;
  // Fails unless this node has a valid membership lease and has recovered.
  Status check_fence() const;

  // Fails if etcd has lost data, so that no record is changed before the loss is repaired.
  Result<membership::Snapshot> read_snapshot();
  // A compare-and-swap of the node record of `name`. Fails if the record has changed since it was
  // read. Also fails unless that node is registered (if `is_member`) or is not (otherwise).
  Status update_record(const std::string& name, membership::NodeRecord record, bool is_member);

 private:
  // heartbeat(), poll() and install_view() are the bodies of the three threads. Each returns the
  // time of its next run.

  // These run on the heartbeat thread. It leaves reading the membership to the poll thread, because
  // a slow read could delay a renewal until the lease has expired.
  Time heartbeat();
  void accept_renewal(Time start, std::uint64_t incarnation);
  void renew_through_peers(Time start);
  void extend_lease(Time start, std::uint64_t incarnation);

  // These run on the poll thread.
  Time poll();
  Status poll_once();
  Result<bool> has_changed();
  bool is_registration_valid(const membership::Snapshot& snapshot) const;
  // `last_seen` is what this node had read from etcd before `snapshot`. Comparing the two shows
  // whether etcd has lost data.
  Status register_again(const membership::Snapshot& snapshot, const LastSeen& last_seen);
  Status register_self(const membership::Snapshot& snapshot, membership::NodeRecord record,
                       bool keeps_incarnation, std::vector<membership::Member> witnesses = {});
  void trim_offline_records(const membership::Snapshot& snapshot);

  // Handles a peer's PeerLeaseRenew. Success is the promise, and the reply's number is unused.
  Result<wire::NumberReply> grant_peer_lease(const PeerLeaseRenew& request);
  Result<wire::NumberReply> accept_removal(const RemovalNotice& notice);
  Time install_view();
  // Returns a copy of `latest_` and of `own_updates_`.
  std::pair<std::shared_ptr<const membership::Snapshot>, OwnUpdates> remembered() const;

  LockedStore& locked_store_;
  Peers& peers_;
  const std::shared_ptr<membership::MembershipStore> membership_store_;
  const NetworkOptions options_;
  const std::chrono::milliseconds liveness_;
  const Hooks hooks_;
  std::atomic<bool> etcd_unreachable_ = false;
  std::atomic<bool> relies_on_peers_ = false;  // The peers made the last extension of the lease.
  // The start of a renewal that the next read of the membership must confirm, or zero.
  std::atomic<Time> unverified_renewal_ = Time();
  // The value of `registration_count_` for the current registration, or 0 if there may be none. The
  // heartbeat compares it before and after a renewal, to ignore a result for an older registration.
  std::atomic<std::uint64_t> registration_ = 0;
  // etcd's revision at the last poll. The heartbeat wakes the poll thread when it sees another.
  std::atomic<std::int64_t> revision_seen_ = 0;
  std::atomic<bool> must_read_ = false;       // The next poll must read the whole membership.
  std::atomic<bool> peers_disagree_ = false;  // refresh() was called since the last poll.

  // Only the poll thread changes these, so it reads them without the mutex. Other threads also read
  // `self_`, so they lock the mutex to read it, and the poll thread locks it to change it.
  membership::Member self_;
  std::uint64_t registration_count_ = 0;
  bool is_registering_ = false;  // `self_` has a new incarnation that is in no view yet.
  Status last_poll_status_;
  Time last_poll_at_;  // The start of the last poll. Most polls only check for a change.
  Time last_read_at_;  // When a poll last read the whole membership.

  mutable std::mutex mutex_;  // Guards the state below.
  std::shared_ptr<const membership::Snapshot> latest_;
  // This node's updates of node records since `latest_` was read. If a later snapshot lacks one,
  // etcd has lost data.
  OwnUpdates own_updates_;
  std::uint64_t incarnation_ = 0;  // This node's incarnation in `latest_`.
  // The etcd revision of this node's record when its last recovery ended. If a later revision of
  // the record has `all_suspect`, that mark is new, and the node must recover again.
  std::int64_t recovered_revision_ = 0;
  std::optional<Recovery> recovery_;
  Time lease_expiry_;  // The end of the membership lease.
  // No view that drops a member is installed before this time. This keeps the promises that
  // grant_peer_lease() made, and gives the others time to register again after etcd has lost them.
  Time keep_members_until_;
  Time registered_at_;
  // Set by a RemovalNotice. The lease is then not extended until the node has registered again.
  bool is_known_removed_ = false;

  PeriodicThread view_thread_;  // Builds the views, which is slow for a large cluster.
  PeriodicThread poll_thread_;
  PeriodicThread heartbeat_thread_;
};

}  // namespace tiffin::cluster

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

#include "server/cluster/notes.h"
#include "server/cluster/peers.h"
#include "util/chore.h"

namespace tiffin::cluster {

class Membership {
 public:
  struct Hooks {
    // Called once etcd has the record, before this node serves. Only the first call can fail.
    std::function<Status(const roster::Note&)> on_enrolment;
    std::function<void(const View* before, const ViewPtr& now)> on_view;
  };
  // A pending recovery, which must finish before named keys are served again.
  struct Probation {
    std::uint64_t incarnation;
    roster::Note note;
    Time began;
  };

  Membership(LockedStore& desk, Peers& peers, std::unique_ptr<roster::Roster> roster,
             roster::Member me, NetworkOptions options, Hooks hooks);

  // Registers this node, and returns once it has a view.
  Status join();
  // Sends a StopNotice, so that the others no longer need this node's replies, and freezes the
  // view.
  void announce_stop();
  void leave();
  // Schedules a check of etcd, because a peer seems to have a different view.
  void refresh();

  std::optional<Probation> probation() const;
  Status end_probation(const Probation& probation);
  bool is_cut_off() const { return cut_off_; }
  // True shortly after registration. Writes wait then, so that nodes that were removed together can
  // rejoin without missing any.
  bool has_just_enrolled() const;
  // Fails unless this node has a valid membership lease and has recovered.
  Status check_fence() const;

  // Fails if etcd has lost data, so that no record is changed before the loss is repaired.
  Result<roster::Snapshot> read_roster();
  // Fails if the record has changed since it was read, or if `is_member` is wrong about its node.
  Status amend(const std::string& name, roster::Note note, bool listed);

 private:
  // These run on the heartbeat thread. It never reads the membership, which can take longer than a
  // lease lasts.
  Time beat();
  void ask_peers_to_vouch(Time start);
  void trust_from(Time start, std::uint64_t incarnation);

  // These run on the poll thread.
  Time follow();
  Status consult_roster();
  Result<bool> has_changed();
  bool is_in_good_standing(const roster::Snapshot& snapshot) const;
  Status enrol_again(const roster::Snapshot& snapshot, const Memory& memory);
  Status enrol(const roster::Snapshot& snapshot, roster::Note note, bool carries_on);
  void forget_oldest_absentee(const roster::Snapshot& snapshot);

  Result<wire::Number> vouch(const Vouch& request);
  Time adopt();

  LockedStore& desk_;
  Peers& peers_;
  const std::unique_ptr<roster::Roster> roster_;
  const NetworkOptions options_;
  const std::chrono::milliseconds liveness_;
  const Hooks hooks_;
  std::atomic<bool> cut_off_ = false;
  // The number of the current registration. 0 while this node is not known to be registered.
  std::atomic<std::uint64_t> listing_ = 0;
  std::atomic<std::int64_t> revision_seen_ = 0;
  std::atomic<bool> must_read_ = false;
  std::atomic<bool> peers_disagree_ = false;

  // These belong to the poll thread. Only it changes `self_`, and does so under the mutex.
  roster::Member me_;
  std::uint64_t enrolments_ = 0;
  bool is_enrolling_ = false;  // `self_` has a new incarnation that is in no view yet.
  Status last_consulted_;
  Time last_consulted_at_;
  Time last_read_at_;

  mutable std::mutex mutex_;  // Guards the state below.
  std::shared_ptr<const roster::Snapshot> latest_;
  OwnChanges amended_;                 // See LastSeen.
  std::uint64_t incarnation_ = 0;      // This node's incarnation in `latest_`.
  std::int64_t cleaned_revision_ = 0;  // The record's revision at the last recovery.
  std::optional<Probation> probation_;
  Time trusted_until_;
  Time keep_members_until_;
  Time enrolled_at_;

  Chore adopter_;  // Builds the views, which is slow for a large cluster.
  Chore reader_;
  Chore heart_;
};

}  // namespace tiffin::cluster

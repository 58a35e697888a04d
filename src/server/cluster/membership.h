// Keeps this node in the roster, and the view in step with it.
//
// A node trusts its named keys only for as long as no other can have dropped it from its view: for
// most of the liveness after it renewed its listing, or, with the roster out of reach, after every
// other member has vouched for it.
#pragma once

#include <optional>

#include "server/cluster/directory.h"
#include "server/cluster/notes.h"
#include "server/cluster/peers.h"
#include "util/chore.h"

namespace tiffin::cluster {

class Membership {
 public:
  struct Hooks {
    // The roster has the note, and no member has the node in view yet. Only the first can fail.
    std::function<Status(const roster::Note&)> on_enrolment;
    std::function<void(const View* before, const View& now)> on_view;
  };
  // What must be done about the named keys before they are served again.
  struct Probation {
    std::uint64_t incarnation;
    roster::Note note;
    Time began;
  };

  Membership(LockedStore& desk, Peers& peers, Directory& directory,
             std::unique_ptr<roster::Roster> roster, roster::Member me, NetworkOptions options,
             Hooks hooks);

  // Returns once there is a view.
  Status join();
  // Tells the others that they need this node's word no more. The view stays as it is from then on.
  void announce_stop();
  void leave();
  // Looks at the roster soon.
  void refresh();

  std::optional<Probation> probation() const;
  Status end_probation(const Probation& probation);
  bool is_cut_off() const { return cut_off_; }
  // Nodes that lost their places together get a moment to return together, and so miss nothing.
  bool has_just_enrolled() const;
  Status check_fence() const;

  // Fails if etcd has lost data, so that no note is changed before the loss is dealt with.
  Result<roster::Snapshot> read_roster();
  // Fails if the note has changed since it was read, or if `listed` is wrong about its node.
  Status amend(const std::string& name, roster::Note note, bool listed);

 private:
  // The heartbeat's thread. It never reads the roster, which can take longer than a lease lasts.
  Time beat();
  void ask_peers_to_vouch(Time start);
  void trust_from(Time start, std::uint64_t incarnation);

  // The reader's thread.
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
  Directory& directory_;
  const std::unique_ptr<roster::Roster> roster_;
  const NetworkOptions options_;
  const std::chrono::milliseconds liveness_;
  const Hooks hooks_;
  std::atomic<bool> cut_off_ = false;
  // Counts the enrolments. 0 while the roster is not known to list this node.
  std::atomic<std::uint64_t> listing_ = 0;
  std::atomic<std::int64_t> revision_seen_ = 0;
  std::atomic<bool> must_read_ = false;
  std::atomic<bool> peers_disagree_ = false;

  // For the reader's thread. It alone changes `me_`, under the mutex.
  roster::Member me_;
  std::uint64_t enrolments_ = 0;
  bool is_enrolling_ = false;  // As `me_.incarnation`, which no view has had.
  Status last_consulted_;
  Time last_consulted_at_;
  Time last_read_at_;

  mutable std::mutex mutex_;  // Guards all below.
  std::shared_ptr<const roster::Snapshot> latest_;
  OwnChanges amended_;                 // See Memory.
  std::uint64_t incarnation_ = 0;      // The one that `latest_` lists.
  std::int64_t cleaned_revision_ = 0;  // Of the note that the last probation dealt with.
  std::optional<Probation> probation_;
  Time trusted_until_;
  Time keep_members_until_;
  Time enrolled_at_;

  Chore adopter_;  // A large view takes long to build.
  Chore reader_;
  Chore heart_;
};

}  // namespace tiffin::cluster

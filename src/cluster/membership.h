// Keeps this node in the roster, and the view in step with it.
//
// A node trusts its named keys only for as long as no other can have dropped it from its view: for
// most of the liveness after it renewed its listing, or, with the roster out of reach, after every
// other member that runs has vouched for it.
#pragma once

#include <optional>

#include "base/chore.h"
#include "cluster/directory.h"
#include "cluster/peers.h"

namespace tiffin::cluster {

using Log = std::function<void(std::string_view)>;

class Membership {
 public:
  static constexpr std::size_t kMaxAbsentees = 1024;
  static constexpr std::size_t kMaxVoidSpaces = 64;

  struct Hooks {
    // Drops the namespaces that the note voids.
    std::function<void(const roster::Note&)> on_enrolment;
    std::function<void(const View* before, const View& now)> on_view;
    Log log;
  };
  // What must be done about the named keys before they are served again.
  struct Probation {
    std::uint64_t incarnation;
    roster::Note note;
  };

  Membership(Desk& desk, Peers& peers, Directory& directory, std::unique_ptr<roster::Roster> roster,
             roster::Member me, std::chrono::seconds liveness, Hooks hooks);

  // Returns once there is a view.
  Status join();
  void leave();
  // Looks at the roster soon.
  void refresh() { heart_.wake(); }

  std::optional<Probation> probation() const;
  Status end_probation(const Probation& probation);
  bool is_cut_off() const { return cut_off_; }

  // Before named keys change, or a namespace is invalidated: notes it for all who are away.
  Status warn_absentees(const View& view, std::optional<std::string_view> void_space = {});
  Status check_fence() const;

 private:
  Time beat();
  Status consult_roster(Time start);
  Status enrol(const roster::Snapshot& snapshot);
  roster::Note note_for(const roster::Snapshot& snapshot, bool unbroken) const;
  void forget_oldest_absentee(const roster::Snapshot& snapshot);
  void ask_peers_to_vouch(Time start);
  Result<wire::Number> vouch(const Vouch& request);
  void trust_from(Time start);
  Time adopt();

  Desk& desk_;
  Peers& peers_;
  Directory& directory_;
  const std::unique_ptr<roster::Roster> roster_;
  const std::chrono::milliseconds liveness_;
  const Hooks hooks_;
  std::atomic<bool> cut_off_ = false;
  std::timed_mutex warning_;

  // For the heartbeat's thread.
  roster::Member me_;
  bool has_enrolled_ = false;
  std::int64_t revision_seen_ = 0;
  Time last_beat_;

  mutable std::mutex mutex_;  // Guards all below.
  std::shared_ptr<const roster::Snapshot> latest_;
  std::uint64_t incarnation_ = 0;
  std::optional<Probation> probation_;
  Time trusted_until_;
  Time keep_members_until_;
  Time enrolled_at_;

  Chore heart_;
  Chore adopter_;  // A large view takes long to build, and must not delay a heartbeat.
};

}  // namespace tiffin::cluster

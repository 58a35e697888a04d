#include "server/cluster/membership.h"

#include <algorithm>
#include <thread>

#include "util/log.h"
#include "util/random.h"

namespace tiffin::cluster {
namespace {

using roster::Member;
using roster::Note;
using roster::Snapshot;
using std::chrono::milliseconds;

bool lists(const Snapshot& snapshot, const Member& member) {
  const Member* const found = find_member(snapshot, member.name);
  return found != nullptr && found->incarnation == member.incarnation &&
         snapshot.notes.contains(member.name);
}

bool is_conflict(const Status& status) {
  return !status.ok() && status.error().message == other_view().message;
}

}  // namespace

Membership::Membership(LockedStore& desk, Peers& peers, std::unique_ptr<roster::Roster> roster,
                       Member me, NetworkOptions options, Hooks hooks)
    : desk_(desk),
      peers_(peers),
      roster_(std::move(roster)),
      options_(std::move(options)),
      liveness_(options_.liveness),
      hooks_(std::move(hooks)),
      me_(std::move(me)) {
  peers.on<Vouch>([this](const Vouch& request) { return vouch(request); });
  peers.on<Stopping>([this](const Stopping& request) -> Result<wire::Number> {
    peers_.note_stop(request.envelope.from);
    return wire::Number{};
  });
}

Status Membership::join() {
  TIFFIN_TRY(heart_.start("tiffin-lease", [this] { return beat(); }));
  const Time give_up = Clock::now() + std::chrono::seconds(10);
  for (Status joined = consult_roster(); !joined.ok(); joined = consult_roster()) {
    if (Clock::now() > give_up || joined.error().code == Code::kInvalidArgument) return joined;
    std::this_thread::sleep_for(milliseconds(100));
  }
  adopt();
  if (!peers_.view()) return other_view();
  TIFFIN_TRY(adopter_.start("tiffin-view", [this] { return adopt(); }));
  return reader_.start("tiffin-etcd", [this] { return follow(); });
}

void Membership::announce_stop() {
  adopter_.stop();
  const ViewPtr view = peers_.view();
  const Time until = Clock::now() + milliseconds(500);
  static_cast<void>(fan_out(everyone(*view), [&](Seat seat, const Rows& /*rows*/) -> Status {
    if (seat != view->self) TIFFIN_TRY(peers_.ask(*view, seat, Stopping{}, {until}));
    return {};
  }));
}

void Membership::leave() {
  reader_.stop();
  heart_.stop();
  adopter_.stop();
  {
    const std::scoped_lock lock(mutex_);
    trusted_until_ = {};
    desk_.set_names_until({});
  }
  if (std::exchange(enrolments_, 0) == 0 || cut_off_) return;
  // A node without a disk brings no values back, so its missed writes need not be tracked.
  if (latest_ && !desk_.has_disk()) {
    Note last = latest_->notes.at(me_.name);
    last.void_all = true;
    static_cast<void>(roster_->amend(me_.name, last, true));
  }
  static_cast<void>(roster_->resign());
}

void Membership::refresh() {
  peers_disagree_ = true;
  reader_.wake();
}

Time Membership::beat() {
  const Time start = Clock::now();
  std::unique_lock lock(mutex_);
  std::uint64_t listing = listing_;
  const std::uint64_t incarnation = me_.incarnation;
  const bool has_enrolled = enrolled_at_ != Time();
  lock.unlock();
  if (!has_enrolled) return start + (liveness_ / 10);

  const Result<roster::Renewal> renewal = roster_->renew(liveness_ / 5);
  const bool was_cut_off = cut_off_.exchange(!renewal.ok());
  if (was_cut_off == renewal.ok()) {
    write_log(renewal.ok() ? LogLevel::kInfo : LogLevel::kWarning,
              renewal.ok() ? "etcd is reachable again" : renewal.error().message);
    must_read_ = true;
  }
  if (renewal.ok() && !renewal->in_time) listing_.compare_exchange_strong(listing, 0);
  if (renewal.ok() && (must_read_ || listing_ == 0 || renewal->revision != revision_seen_))
    reader_.wake();
  if (renewal.ok() && renewal->in_time && listing != 0 && listing == listing_) {
    trust_from(start, incarnation);
  } else {
    ask_peers_to_vouch(Clock::now());
  }
  return start + (liveness_ / 10);
}

void Membership::ask_peers_to_vouch(Time start) {
  const ViewPtr view = peers_.view();
  if (!view) return;
  const Status vouched = fan_out(everyone(*view), [&](Seat seat, const Rows& /*rows*/) -> Status {
    if (peers_.has_stopped(*view, seat)) return {};
    TIFFIN_TRY(
        peers_.ask(*view, seat, Vouch{.for_ms = to_ms(liveness_)}, {start + (liveness_ / 5)}));
    return {};
  });
  if (vouched.ok()) trust_from(start, view->me().incarnation);
}

Result<wire::Number> Membership::vouch(const Vouch& request) {
  constexpr std::chrono::minutes kLongest{10};
  const std::scoped_lock lock(mutex_);
  if ((!cut_off_ && listing_ != 0) || !peers_.view()->contains(request.envelope.from))
    return other_view();
  const Time until = Clock::now() + std::min<milliseconds>(milliseconds(request.for_ms), kLongest);
  keep_members_until_ = std::max(keep_members_until_, until);
  return wire::Number{};
}

void Membership::trust_from(Time start, std::uint64_t incarnation) {
  const std::scoped_lock lock(mutex_);
  if (incarnation != me_.incarnation) return;
  trusted_until_ = std::max(trusted_until_, start + (liveness_ * 4 / 5));
  if (!probation_) desk_.set_names_until(trusted_until_);
}

Time Membership::follow() {
  constexpr milliseconds kLeastGap{20};
  if (Clock::now() < last_consulted_at_ + kLeastGap) return last_consulted_at_ + kLeastGap;
  // The heartbeat thread wakes this one when etcd is reachable again.
  if (cut_off_) return Time::max();
  last_consulted_at_ = Clock::now();
  const Status consulted = consult_roster();
  if (!consulted.ok()) must_read_ = true;
  if (is_conflict(consulted)) return Clock::now();
  if (!consulted.ok() && last_consulted_.ok()) log_warning("{}", consulted.error().message);
  last_consulted_ = consulted;
  return Time::max();
}

Status Membership::consult_roster() {
  TIFFIN_LET(changed, has_changed());
  if (!changed) return {};
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Snapshot> before = latest_;
  const OwnChanges amended = amended_;
  lock.unlock();

  TIFFIN_LET(snapshot, roster_->read());
  if (!is_in_good_standing(snapshot) ||
      (before && has_lost_data(snapshot, {*before, amended, me_.name}))) {
    if (before) {
      TIFFIN_TRY(enrol_again(snapshot, {*before, amended, me_.name}));
    } else {
      TIFFIN_LET(note, note_at_start(snapshot, me_.name, desk_.lineage(), options_));
      TIFFIN_TRY(enrol(snapshot, std::move(note), false));
    }
    TIFFIN_LET(after, roster_->read());
    snapshot = std::move(after);
    if (!lists(snapshot, me_)) return other_view();
  }
  forget_oldest_absentee(snapshot);
  revision_seen_ = snapshot.revision;
  last_read_at_ = Clock::now();
  is_enrolling_ = false;
  lock.lock();
  latest_ = std::make_shared<Snapshot>(std::move(snapshot));
  incarnation_ = me_.incarnation;
  for (const auto& [name, change] : amended) {
    if (amended_[name] == change) amended_.erase(name);
  }
  adopter_.wake();
  return {};
}

// etcd's global revision also counts other programs' writes, so this compares the cluster's
// version.
Result<bool> Membership::has_changed() {
  const bool peers_disagree = peers_disagree_.exchange(false);
  if (must_read_.exchange(false) || listing_ == 0 || is_enrolling_) return true;
  TIFFIN_LET(summary, roster_->summarize());
  if (summary.version != latest_->version || summary.revision < latest_->revision) return true;
  // After a rollback of etcd, the version and even the revision can be the same as before.
  if (peers_disagree &&
      (summary.revision != latest_->revision || Clock::now() > last_read_at_ + (kBrief / 4)))
    return true;
  revision_seen_ = summary.revision;
  return false;
}

// False if this node must register again. That is also the case if a member that detected data loss
// in etcd has marked this node's record `all_suspect` just after it rejoined.
bool Membership::is_in_good_standing(const Snapshot& snapshot) const {
  if (listing_ == 0 || !lists(snapshot, me_)) return false;
  const Note& note = snapshot.notes.at(me_.name);
  const std::scoped_lock lock(mutex_);
  return !note.void_all || note.revision <= cleaned_revision_ ||
         (probation_ && probation_->note.void_all);
}

Status Membership::enrol_again(const Snapshot& snapshot, const Memory& memory) {
  listing_ = 0;
  const bool has_lost = has_lost_data(snapshot, memory);
  const Member* const rival = find_member(snapshot, me_.name);
  if (!has_lost && rival != nullptr && rival->incarnation != me_.incarnation &&
      rival->incarnation != incarnation_) {
    return fail(Code::kUnavailable,
                "the node at {} has registered with this node's name; give each its own address, "
                "and no copy of another's disk",
                printable(rival->address));
  }
  for (const auto& [name, note] : notes_to_repair(snapshot, memory)) {
    TIFFIN_LET(repaired, roster_->amend(name, note, find_member(snapshot, name) != nullptr));
    if (!repaired) return other_view();
  }

  std::unique_lock lock(mutex_);
  const bool unbroken = Clock::now() < trusted_until_;
  Note note = note_on_return(snapshot, memory, unbroken, me_.incarnation);
  if (probation_ && has_lost) {
    note.stale_names = note.stale_names || probation_->note.has_missed_names();
    note.void_names = note.void_names || probation_->note.void_names;
  }
  // etcd has lost this node, but no member has removed it. Keep the others in the view until they
  // have had time to register again too.
  const bool carries_on = unbroken && note.is_clean() && !probation_;
  if (carries_on) keep_members_until_ = std::max(keep_members_until_, Clock::now() + liveness_);
  lock.unlock();
  TIFFIN_TRY(enrol(snapshot, std::move(note), carries_on));
  if (has_lost) {
    log_warning("etcd was wiped or rolled back, and this node has registered again");
  } else if (!carries_on) {
    log_warning("this node was removed from the membership, and has rejoined");
  }
  return {};
}

Status Membership::enrol(const Snapshot& snapshot, Note note, bool carries_on) {
  if (find_member(snapshot, me_.name) == nullptr && snapshot.members.size() >= kMaxMembers) {
    return invalid("the cluster has {} nodes, its limit; start another", kMaxMembers);
  }
  const store::Lineage& lineage = desk_.lineage();
  const bool has_past = latest_ || (lineage.identity != 0 && !lineage.is_newcomer);
  std::unique_lock lock(mutex_);
  if (!carries_on) {
    trusted_until_ = {};
    desk_.set_names_until({});
    if (!std::exchange(is_enrolling_, true))
      me_.incarnation = random_word() | std::uint64_t{1} << 63U;
  }
  lock.unlock();
  note.run = lineage.run;
  note.incarnation = me_.incarnation;
  note.etcd_id = snapshot.etcd_id;
  note.recreated = false;
  if (const auto kept = snapshot.notes.find(me_.name); kept != snapshot.notes.end())
    note.amendment = kept->second.amendment;
  if (!note.missed) note.missed.emplace();
  const Time start = Clock::now();
  TIFFIN_LET(enrolled, roster_->enrol(me_, note, options_.liveness));
  if (!enrolled) return other_view();

  lock.lock();
  if (!carries_on && has_past) probation_ = {me_.incarnation, note, Clock::now()};
  cleaned_revision_ = 0;
  enrolled_at_ = Clock::now();
  listing_ = ++enrolments_;
  lock.unlock();
  trust_from(start, me_.incarnation);
  if (carries_on) return {};
  const Status recorded = hooks_.on_enrolment(note);
  // kInvalidArgument stops the retries, which cannot help a disk that has failed.
  return recorded.ok() ? recorded : Error{Code::kInvalidArgument, recorded.error().message};
}

void Membership::forget_oldest_absentee(const Snapshot& snapshot) {
  if (snapshot.notes.size() <= snapshot.members.size() + kMaxAbsentees ||
      snapshot.members[0].name != me_.name) {
    return;
  }
  const auto absent = absentees_of(snapshot);
  // Prefer nodes without disks, since a node with disks cannot start without its record.
  const auto oldest = std::ranges::min_element(absent, {}, [](const auto& entry) {
    return std::tuple(entry.second.run != 0, !entry.second.void_all, entry.second.revision);
  });
  static_cast<void>(roster_->forget(oldest->first, oldest->second));
}

Time Membership::adopt() {
  const ViewPtr before = peers_.view();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Snapshot> snapshot = latest_;
  const std::uint64_t incarnation = incarnation_;
  if (before && before->fingerprint == fingerprint_of(*snapshot)) return Time::max();
  lock.unlock();
  const auto view = std::make_shared<const View>(*snapshot, incarnation, before.get());
  const auto has_left = [&](const Member& member) {
    return find_member(*snapshot, member.name) == nullptr;
  };
  const bool loses_any = before && before->me().incarnation == incarnation &&
                         std::ranges::any_of(before->members, has_left);

  lock.lock();
  if (loses_any && Clock::now() < keep_members_until_) return keep_members_until_;
  desk_.set_alone(false);
  peers_.set_view(view);
  desk_.set_alone(view->size() == 1);
  lock.unlock();
  hooks_.on_view(before.get(), view);
  return Time::max();
}

std::optional<Membership::Probation> Membership::probation() const {
  const std::scoped_lock lock(mutex_);
  return probation_;
}

Status Membership::end_probation(const Probation& probation) {
  TIFFIN_LET(snapshot, roster_->read());
  const std::string name = peers_.view()->me().name;
  const Note& note = snapshot.notes[name];
  if (note.incarnation != probation.incarnation || (note.void_all && !probation.note.void_all))
    return other_view();
  if (!note.is_clean()) {
    TIFFIN_TRY(amend(name,
                     {.run = note.run,
                      .incarnation = note.incarnation,
                      .revision = note.revision,
                      .missed = roster::MissedWrites(),
                      .etcd_id = note.etcd_id,
                      .amendment = note.amendment},
                     true));
  }
  const std::scoped_lock lock(mutex_);
  if (!probation_ || probation_->incarnation != probation.incarnation) return other_view();
  probation_.reset();
  cleaned_revision_ = note.revision;
  desk_.set_names_until(trusted_until_);
  return {};
}

Result<Snapshot> Membership::read_roster() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Snapshot> before = latest_;
  const OwnChanges amended = amended_;
  const std::string name = me_.name;
  lock.unlock();
  TIFFIN_LET(snapshot, roster_->read());
  if (!has_lost_data(snapshot, {*before, amended, name})) return snapshot;
  must_read_ = true;
  reader_.wake();
  return other_view();
}

Status Membership::amend(const std::string& name, Note note, bool listed) {
  if (!listed) note.amendment = note.amendment.next();
  TIFFIN_LET(updated, roster_->amend(name, note, listed));
  if (!updated) return other_view();
  const std::scoped_lock lock(mutex_);
  amended_[name] = {note.revision + 1, note.amendment};
  return {};
}

bool Membership::has_just_enrolled() const {
  const std::scoped_lock lock(mutex_);
  return Clock::now() < enrolled_at_ + (liveness_ / 5);
}

Status Membership::check_fence() const {
  if (desk_.names_are_valid()) return {};
  return fail(Code::kUnavailable,
              "this node is cut off from the cluster, or joining it, and serves no named keys; "
              "check etcd and the network");
}

}  // namespace tiffin::cluster

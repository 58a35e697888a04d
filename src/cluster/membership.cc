#include "cluster/membership.h"

#include <algorithm>
#include <thread>

#include "base/random.h"

namespace tiffin::cluster {
namespace {

using roster::Member;
using roster::Note;
using roster::Snapshot;
using std::chrono::milliseconds;

const Member* find_member(const Snapshot& snapshot, const std::string& name) {
  const auto found = std::ranges::find(snapshot.members, name, &Member::name);
  return found != snapshot.members.end() ? &*found : nullptr;
}

// False if the note says so already.
bool add_warning(Note& note, std::optional<std::string_view> void_space) {
  if (note.void_all) return false;
  if (!void_space) return !std::exchange(note.stale_names, true);
  if (std::ranges::count(note.void_spaces, *void_space) > 0) return false;
  note.void_all = note.void_spaces.size() >= Membership::kMaxVoidSpaces;
  if (!note.void_all) note.void_spaces.emplace_back(*void_space);
  return true;
}

}  // namespace

Membership::Membership(Desk& desk, Peers& peers, Directory& directory,
                       std::unique_ptr<roster::Roster> roster, Member me,
                       std::chrono::seconds liveness, Hooks hooks)
    : desk_(desk),
      peers_(peers),
      directory_(directory),
      roster_(std::move(roster)),
      liveness_(liveness),
      hooks_(std::move(hooks)),
      me_(std::move(me)) {
  peers.on<Vouch>([this](const Vouch& request) { return vouch(request); });
}

Status Membership::join() {
  const Time give_up = Clock::now() + std::chrono::seconds(10);
  for (Status joined = consult_roster(Clock::now()); !joined.ok();
       joined = consult_roster(Clock::now())) {
    if (Clock::now() > give_up || joined.error().code == Code::kInvalidArgument) return joined;
    std::this_thread::sleep_for(milliseconds(100));
  }
  TIFFIN_TRY(heart_.start("tiffin-heart", [this] { return beat(); }));
  adopt();
  if (!peers_.view()) return other_view();
  return adopter_.start("tiffin-view", [this] { return adopt(); });
}

void Membership::leave() {
  heart_.stop();
  adopter_.stop();
  {
    const std::scoped_lock lock(mutex_);
    trusted_until_ = {};
    desk_.set_names_until({});
  }
  if (!std::exchange(has_enrolled_, false) || cut_off_) return;
  // Without a disk it brings nothing back, so nobody need warn it.
  const auto note = latest_ ? latest_->notes.find(me_.name) : decltype(latest_->notes.cend())();
  if (latest_ && note != latest_->notes.end() && !desk_.store().disk().exists()) {
    Note last = note->second;
    last.void_all = true;
    static_cast<void>(roster_->amend(me_.name, last, true));
  }
  static_cast<void>(roster_->resign());
}

Time Membership::beat() {
  constexpr milliseconds kLeastGap{20};
  const Time start = Clock::now();
  if (start < last_beat_ + kLeastGap) return last_beat_ + kLeastGap;
  last_beat_ = start;
  const Status consulted = consult_roster(start);
  if (cut_off_.exchange(!consulted.ok()) == consulted.ok()) {
    hooks_.log(consulted.ok() ? "the roster is in reach again" : consulted.error().message);
  }
  if (!consulted.ok()) ask_peers_to_vouch(Clock::now());
  return start + (liveness_ / 10);
}

Status Membership::consult_roster(Time start) {
  TIFFIN_LET(renewal, has_enrolled_ ? roster_->renew(liveness_ / 5) : roster::Renewal{});
  if (!renewal.in_time || renewal.revision != revision_seen_) {
    TIFFIN_LET(snapshot, roster_->read());
    const auto lists_me = [&] {
      const Member* const listed = find_member(snapshot, me_.name);
      return listed != nullptr && listed->incarnation == me_.incarnation;
    };
    if (!renewal.in_time || !lists_me()) {
      revision_seen_ = 0;
      start = Clock::now();
      TIFFIN_TRY(enrol(snapshot));
      TIFFIN_LET(after, roster_->read());
      snapshot = std::move(after);
      if (!lists_me()) return other_view();
    }
    forget_oldest_absentee(snapshot);
    revision_seen_ = snapshot.revision;
    const std::scoped_lock lock(mutex_);
    latest_ = std::make_shared<Snapshot>(std::move(snapshot));
    incarnation_ = me_.incarnation;
    adopter_.wake();
  }
  trust_from(start);
  return {};
}

// What this node must assume that it has missed.
Note Membership::note_for(const Snapshot& snapshot, bool unbroken) const {
  const store::Lineage& lineage = desk_.store().disk().lineage();
  const auto kept = snapshot.notes.find(me_.name);
  Note note = kept != snapshot.notes.end() ? kept->second : Note{};
  if (!has_enrolled_ && (lineage.identity == 0 || lineage.is_newcomer)) {
    note = {.revision = note.revision};
  } else if (note.revision == 0) {
    note.void_all = !unbroken;
  } else if (note.run != lineage.run && note.run != lineage.previous_run) {
    note.void_names = true;
  }
  note.run = lineage.run;
  return note;
}

Status Membership::enrol(const Snapshot& snapshot) {
  const Member* const rival = find_member(snapshot, me_.name);
  if (has_enrolled_ && rival != nullptr && rival->incarnation != me_.incarnation) {
    return fail(Code::kUnavailable,
                "the node at {} has taken this one's place; give each its own address, "
                "and no copy of another's disk",
                printable(rival->address));
  }
  if (rival == nullptr && snapshot.members.size() >= kMaxMembers) {
    return invalid("the cluster has {} nodes, its limit; start another", kMaxMembers);
  }
  std::unique_lock lock(mutex_);
  const bool unbroken = Clock::now() < trusted_until_;
  Note note = note_for(snapshot, unbroken);
  // The roster has lost this node, but no member has. The others need time to find the same.
  const bool carries_on = unbroken && note.is_clean() && !probation_;
  if (carries_on) keep_members_until_ = std::max(keep_members_until_, Clock::now() + liveness_);
  if (!carries_on) {
    trusted_until_ = {};
    desk_.set_names_until({});
    me_.incarnation = random_word() | std::uint64_t{1} << 63U;
    probation_ = {me_.incarnation, note};
  }
  lock.unlock();
  if (!carries_on) hooks_.on_enrolment(note);
  note.incarnation = me_.incarnation;
  const auto liveness = std::chrono::ceil<std::chrono::seconds>(liveness_);
  TIFFIN_LET(enrolled, roster_->enrol(me_, note, liveness));
  if (!enrolled) return other_view();
  if (std::exchange(has_enrolled_, true) && !carries_on)
    hooks_.log("this node was expelled, and has joined again");
  lock.lock();
  enrolled_at_ = Clock::now();
  if (note.is_clean()) probation_.reset();
  return {};
}

void Membership::forget_oldest_absentee(const Snapshot& snapshot) {
  if (snapshot.notes.size() <= snapshot.members.size() + kMaxAbsentees ||
      snapshot.members[0].name != me_.name) {
    return;
  }
  const auto absent = absentees_of(snapshot);
  const auto oldest = std::ranges::min_element(absent, {}, [](const auto& entry) {
    return std::pair(!entry.second.void_all, entry.second.revision);
  });
  static_cast<void>(roster_->forget(oldest->first, oldest->second));
}

void Membership::ask_peers_to_vouch(Time start) {
  const ViewPtr view = peers_.view();
  if (!view || view->me().incarnation != me_.incarnation) return;
  const Status vouched = fan_out(everyone(*view), [&](Seat seat, const Rows& /*rows*/) -> Status {
    const auto answer =
        peers_.ask(*view, seat, Vouch{.for_ms = to_ms(liveness_)}, {start + (liveness_ / 5)});
    return answer.ok() || peers_.health(*view, seat) == net::Health::kGone ? Status()
                                                                           : answer.error();
  });
  if (vouched.ok()) trust_from(start);
}

Result<wire::Number> Membership::vouch(const Vouch& request) {
  constexpr std::chrono::minutes kLongest{10};
  const std::scoped_lock lock(mutex_);
  if (!cut_off_ || !peers_.view()->seats.contains(request.envelope.from)) return other_view();
  const Time until = Clock::now() + std::min<milliseconds>(milliseconds(request.for_ms), kLongest);
  keep_members_until_ = std::max(keep_members_until_, until);
  return wire::Number{};
}

void Membership::trust_from(Time start) {
  const std::scoped_lock lock(mutex_);
  trusted_until_ = std::max(trusted_until_, start + (liveness_ * 4 / 5));
  if (!probation_) desk_.set_names_until(trusted_until_);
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
  directory_.set_view(view);
  hooks_.on_view(before.get(), *view);
  directory_.sweep();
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
  if (note.incarnation != probation.incarnation) return other_view();
  const Note clean{.run = note.run, .incarnation = note.incarnation, .revision = note.revision};
  TIFFIN_LET(amended, roster_->amend(name, clean, true));
  const std::scoped_lock lock(mutex_);
  if (!amended || !probation_ || probation_->incarnation != probation.incarnation)
    return other_view();
  probation_.reset();
  desk_.set_names_until(trusted_until_);
  return {};
}

Status Membership::warn_absentees(const View& view, std::optional<std::string_view> void_space) {
  const auto is_needed = [&] {
    return void_space ? view.absent_trust_any : view.absent_trust_names.load();
  };
  if (!is_needed()) return {};
  const Error later{Code::kUnavailable,
                    "a node is away, and etcd has yet to note what it misses; check etcd"};
  const std::unique_lock turn(warning_, kBrief / 10);
  if (!turn || cut_off_) return later;
  if (!is_needed()) return {};
  // Nodes that lost their places together get a moment to return together, and so keep all.
  if (const std::scoped_lock lock(mutex_); Clock::now() < enrolled_at_ + (liveness_ / 5))
    return later;
  TIFFIN_LET(snapshot, roster_->read());
  if (fingerprint_of(snapshot) != view.fingerprint) return refresh(), other_view();
  for (auto& [name, note] : absentees_of(snapshot)) {
    if (!add_warning(note, void_space)) continue;
    TIFFIN_LET(amended, roster_->amend(name, note, false));
    if (!amended) return other_view();
  }
  if (!void_space) view.absent_trust_names = false;
  return {};
}

Status Membership::check_fence() const {
  if (desk_.names_are_valid()) return {};
  return fail(Code::kUnavailable,
              "this node is cut off from the cluster, or joining it, and serves no named keys; "
              "check etcd and the network");
}

}  // namespace tiffin::cluster

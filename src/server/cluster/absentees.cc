#include "server/cluster/absentees.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

constexpr std::chrono::milliseconds kAmendingPatience{100};

Error not_noted_yet() {
  return {Code::kUnavailable,
          "cannot record this write in etcd for a node that is offline; check etcd"};
}

bool add_void_space(roster::Note& note, std::string_view space) {
  if (std::ranges::count(note.void_spaces, space) > 0) return false;
  note.void_all = note.void_spaces.size() >= Absentees::kMaxVoidSpaces;
  if (!note.void_all) note.void_spaces.emplace_back(space);
  return true;
}

}  // namespace

Absentees::Absentees(Peers& peers, Membership& membership)
    : peers_(peers), membership_(membership) {
  peers.on<ReadLog>([this](const ReadLog& request) { return read(request); });
}

Status Absentees::warn(const View& view) {
  if (!view.absent_trust_names) return {};
  const std::unique_lock turn(amending_, kAmendingPatience);
  if (!turn) return not_noted_yet();
  if (!view.absent_trust_names) return {};
  if (membership_.has_just_enrolled()) return not_noted_yet();
  TIFFIN_TRY(amend_all(view, [&](roster::Note& note) { return add_writer(view, note); }));
  view.absent_trust_names = false;
  return {};
}

// A node that rejoins reads the log in a later view, so it sees every write logged in this view.
Status Absentees::log(const View& view, std::span<const LoggedWrite> writes) {
  const std::scoped_lock lock(mutex_);
  TIFFIN_TRY(open_log(view));
  if (view.absent_trust_names) return not_noted_yet();
  append(writes);
  return {};
}

Status Absentees::warn_of_invalidation(const View& view, std::string_view space) {
  if (view.absent_trust_any) {
    const std::unique_lock turn(amending_, kAmendingPatience);
    if (!turn || membership_.has_just_enrolled()) return not_noted_yet();
    TIFFIN_TRY(amend_all(view, [&](roster::Note& note) { return add_void_space(note, space); }));
  }
  // Also log the invalidation, for a node whose record etcd has lost.
  const LoggedWrite write{.digest = digest_of({space}, {}).low, .replaces = true};
  const std::scoped_lock lock(mutex_);
  TIFFIN_TRY(open_log(view));
  append({&write, 1});
  return {};
}

void Absentees::save_log() {
  if (!is_worth_saving_ || membership_.is_cut_off()) return;
  const std::unique_lock turn(amending_, kBrief);
  if (!turn) return;
  // Members that flush or stop together update the same records, so retry on a conflict.
  for (const Time until = Clock::now() + kBrief; is_worth_saving_ && Clock::now() < until;) {
    Result<roster::Snapshot> snapshot = membership_.read_roster();
    if (!snapshot.ok()) return;
    is_worth_saving_ = false;
    for (auto& [name, note] : absentees_of(*snapshot)) {
      if (move_log_into(*peers_.view(), note) && !membership_.amend(name, note, false).ok())
        is_worth_saving_ = true;
    }
  }
}

Status Absentees::amend_all(const View& view, const Change& change) {
  if (membership_.is_cut_off()) return not_noted_yet();
  TIFFIN_LET(snapshot, membership_.read_roster());
  if (fingerprint_of(snapshot) != view.fingerprint) return membership_.refresh(), other_view();
  for (auto& [name, note] : absentees_of(snapshot)) {
    if (!note.void_all && change(note)) TIFFIN_TRY(membership_.amend(name, note, false));
  }
  return {};
}

// The record cannot cover all writes once a writer has left with its log, or if there are too many.
bool Absentees::add_writer(const View& view, roster::Note& note) {
  if (note.stale_names) return false;
  const auto has_gone = [&](const auto& writer) { return !view.contains(writer.first); };
  if (!note.missed || std::ranges::any_of(note.missed->writers, has_gone) ||
      note.missed->writers.size() > kMaxWriters) {
    note.stale_names = true;
    return true;
  }
  is_worth_saving_ = is_worth_saving_ || note.run != 0;
  const std::scoped_lock lock(mutex_);
  const std::uint64_t self = view.me().incarnation;
  const std::uint64_t end = incarnation_ == self ? first_position_ + log_.size() : 0;
  return note.missed->writers.try_emplace(self, end).second;
}

// A node without disks loses its values when the cluster restarts, so its record needs no copy.
bool Absentees::move_log_into(const View& view, roster::Note& note) {
  if (note.run == 0 || note.void_all || !note.missed) return false;
  roster::MissedWrites& missed = *note.missed;
  const auto own = missed.writers.find(view.me().incarnation);
  const std::scoped_lock lock(mutex_);
  if (own == missed.writers.end() || !open_log(view).ok() || own->second < first_position_)
    return false;
  for (std::size_t at = own->second - first_position_; at < log_.size(); ++at) {
    (log_[at].replaces ? missed.replaced : missed.written).insert(log_[at].digest);
    if (missed.replaced.size() + missed.written.size() > kMaxSavedKeys) return false;
  }
  missed.writers.erase(own);
  // Writes now fail until this node has registered as a writer again.
  view.absent_trust_names = true;
  return true;
}

Result<LogPage> Absentees::read(const ReadLog& request) {
  TIFFIN_LET(view, peers_.shared_view(request.envelope));
  const std::scoped_lock lock(mutex_);
  TIFFIN_TRY(open_log(*view));
  if (request.position < first_position_) return LogPage{.is_kept = false};
  LogPage page;
  for (std::size_t at = request.position - first_position_;
       at < log_.size() && page.writes.size() < wire::kMaxListItems; ++at) {
    page.writes.push_back(log_[at]);
  }
  return page;
}

Status Absentees::open_log(const View& view) {
  if (!peers_.is_current(view)) return other_view();
  if (std::exchange(incarnation_, view.me().incarnation) != view.me().incarnation) {
    log_.clear();
    first_position_ = 0;
  }
  return {};
}

void Absentees::append(std::span<const LoggedWrite> writes) {
  log_.insert(log_.end(), writes.begin(), writes.end());
  for (; log_.size() > kMaxLoggedWrites; ++first_position_) log_.pop_front();
}

}  // namespace tiffin::cluster

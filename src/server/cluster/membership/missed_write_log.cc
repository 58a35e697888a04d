#include "server/cluster/membership/missed_write_log.h"

#include <algorithm>

namespace tiffin::cluster {
namespace {

constexpr std::chrono::milliseconds kUpdateLockTimeout{100};

Error not_recorded_error() {
  return {Code::kUnavailable,
          "cannot record this write in etcd for a node that is offline; check etcd"};
}

}  // namespace

MissedWriteLog::MissedWriteLog(Peers& peers, MembershipManager& membership)
    : peers_(peers), membership_(membership) {
  peers.register_handler<ReadLog>([this](const ReadLog& request) { return read(request); });
}

Status MissedWriteLog::register_as_writer(const View& view) {
  if (!view.must_register_writer) return {};
  const std::unique_lock update_lock(update_mutex_, Clock::now() + kUpdateLockTimeout);
  if (!update_lock) return not_recorded_error();
  if (!view.must_register_writer) return {};
  if (membership_.has_just_registered()) return not_recorded_error();
  TIFFIN_TRY(update_offline_records(
      view, [&](membership::NodeRecord& record) { return add_writer(view, record); }));
  view.must_register_writer = false;
  return {};
}

// A node that rejoins reads the log in a later view, so it sees every write logged in this view.
Status MissedWriteLog::log_writes(const View& view, std::span<const LoggedWrite> writes) {
  const std::scoped_lock lock(mutex_);
  TIFFIN_TRY(open_log(view));
  if (view.must_register_writer) return not_recorded_error();
  append(writes);
  return {};
}

Status MissedWriteLog::record_invalidation(const View& view, const NamespaceSet& namespaces) {
  if (view.must_record_invalidation) {
    const std::unique_lock update_lock(update_mutex_, Clock::now() + kUpdateLockTimeout);
    if (!update_lock || membership_.has_just_registered()) return not_recorded_error();
    TIFFIN_TRY(update_offline_records(
        view, [&](membership::NodeRecord& record) { return record.add_invalidation(namespaces); }));
  }
  // Also log the invalidation, for a node whose record etcd has lost.
  const LoggedWrite write{.digest = digest_of(namespaces).low, .replaces = true};
  const std::scoped_lock lock(mutex_);
  TIFFIN_TRY(open_log(view));
  append({&write, 1});
  return {};
}

void MissedWriteLog::save_log() {
  if (!has_unsaved_writes_ || membership_.is_etcd_unreachable()) return;
  const std::unique_lock update_lock(update_mutex_, Clock::now() + kShortTimeout);
  if (!update_lock) return;
  // Members that flush or stop together update the same records, so retry on a conflict.
  for (const Time deadline = Clock::now() + kShortTimeout;
       has_unsaved_writes_ && Clock::now() < deadline;) {
    Result<membership::Snapshot> snapshot = membership_.read_snapshot();
    if (!snapshot.ok()) return;
    has_unsaved_writes_ = false;
    for (auto& [name, record] : offline_records_of(*snapshot)) {
      if (move_log_into(*peers_.view(), record) &&
          !membership_.update_record(name, record, false).ok())
        has_unsaved_writes_ = true;
    }
  }
}

Status MissedWriteLog::update_offline_records(const View& view, const Change& change) {
  if (membership_.is_etcd_unreachable()) return not_recorded_error();
  TIFFIN_LET(snapshot, membership_.read_snapshot());
  if (fingerprint_of(snapshot) != view.fingerprint) return membership_.refresh(), view_mismatch();
  for (auto& [name, record] : offline_records_of(snapshot)) {
    if (!record.all_suspect && change(record))
      TIFFIN_TRY(membership_.update_record(name, record, false));
  }
  return {};
}

// The record cannot cover all writes once a writer has left with its log, or if there are too many.
bool MissedWriteLog::add_writer(const View& view, membership::NodeRecord& record) {
  if (record.has_unlisted_writes) return false;
  const auto has_left = [&](const auto& writer) { return !view.contains(writer.first); };
  if (!record.missed || std::ranges::any_of(record.missed->writers, has_left) ||
      record.missed->writers.size() > kMaxWriters) {
    record.has_unlisted_writes = true;
    return true;
  }
  has_unsaved_writes_ = has_unsaved_writes_ || record.disk_run_id != 0;
  const std::scoped_lock lock(mutex_);
  const std::uint64_t self = view.self_member().incarnation;
  const std::uint64_t end = incarnation_ == self ? first_position_ + log_.size() : 0;
  return record.missed->writers.try_emplace(self, end).second;
}

// A node without disks loses its values when the cluster restarts, so its record needs no copy.
bool MissedWriteLog::move_log_into(const View& view, membership::NodeRecord& record) {
  if (record.disk_run_id == 0 || record.all_suspect || !record.missed) return false;
  membership::MissedWrites& missed = *record.missed;
  const auto own = missed.writers.find(view.self_member().incarnation);
  const std::scoped_lock lock(mutex_);
  if (own == missed.writers.end() || !open_log(view).ok() || own->second < first_position_)
    return false;
  for (std::size_t i = own->second - first_position_; i < log_.size(); ++i) {
    (log_[i].replaces ? missed.replaced : missed.written).insert(log_[i].digest);
    if (missed.replaced.size() + missed.written.size() > kMaxSavedKeys) return false;
  }
  missed.writers.erase(own);
  // Writes now fail until this node has registered as a writer again.
  view.must_register_writer = true;
  return true;
}

Result<LogPage> MissedWriteLog::read(const ReadLog& request) {
  TIFFIN_LET(view, peers_.require_same_view(request.envelope));
  const std::scoped_lock lock(mutex_);
  TIFFIN_TRY(open_log(*view));
  if (request.position < first_position_) return LogPage{.is_retained = false};
  LogPage page;
  for (std::size_t i = request.position - first_position_;
       i < log_.size() && page.writes.size() < wire::kMaxListItems; ++i) {
    page.writes.push_back(log_[i]);
  }
  return page;
}

Status MissedWriteLog::open_log(const View& view) {
  if (!peers_.is_current(view)) return view_mismatch();
  if (std::exchange(incarnation_, view.self_member().incarnation) !=
      view.self_member().incarnation) {
    log_.clear();
    first_position_ = 0;
  }
  return {};
}

void MissedWriteLog::append(std::span<const LoggedWrite> writes) {
  log_.insert(log_.end(), writes.begin(), writes.end());
  for (; log_.size() > kMaxLoggedWrites; ++first_position_) log_.pop_front();
}

}  // namespace tiffin::cluster

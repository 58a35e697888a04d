#include "storage/store/durability.h"

#include <algorithm>

namespace tiffin::store {
namespace {

// Unless requested sooner, a sync starts at this interval or when this many erasures are pending.
constexpr std::chrono::seconds kSyncInterval{5};
constexpr std::size_t kMaxPendingErasures = 16384;
constexpr std::chrono::seconds kStallAfter{30};

}  // namespace

bool Durability::stalled(Time now) const { return syncing_ && now - last_start_ > kStallAfter; }

bool Durability::at_risk(std::string_view key) const {
  const KeyHash hash = hash_key(key);
  return (next_.drives_of(hash) | running_.drives_of(hash) | failed_.drives_of(hash)) != 0 ||
         has_old_value(hash);
}

void Durability::process_completions(const std::function<void(std::uint64_t)>& on_end) {
  const auto is_behind = [&](const auto& drive) {
    return drive->metadata_writer().synced_sequence() < sequence_;
  };
  if (!syncing_ || std::ranges::any_of(drives_, is_behind)) return;
  syncing_ = false;
  if (std::ranges::any_of(drives_, &disk::Drive::sync_failed)) ++failures_;
  keep_failed_erasures();
  on_end(sequence_);
  for (const auto& waiter : std::exchange(running_waiters_, {})) waiter();
}

void Durability::keep_failed_erasures() {
  std::uint64_t failed = 0;
  for (std::size_t drive = 0; drive < drives_.size(); ++drive) {
    if (drives_[drive]->metadata_writer().records_failed()) failed |= std::uint64_t{1} << drive;
  }
  const auto keep = [&](const Erasures& erasures) {
    failed_.all_keys |= erasures.all_keys & failed;
    failed_drives_ |= failed_.all_keys;
    for (const auto& [key, drives] : erasures.keys.entries()) {
      if ((drives & failed) != 0) failed_.keys.add(key, drives & failed);
      failed_drives_ |= drives & failed;
    }
  };
  if ((failed_drives_ & ~failed) != 0) {
    failed_drives_ = 0;
    keep(std::exchange(failed_, {}));
  }
  if (failed != 0) keep(running_);
  running_.keys.clear();
  running_.all_keys = 0;
}

Time Durability::advance(Time now) {
  if (syncing_) return Time::max();
  if (next_waiters_.empty() && next_.keys.size() < kMaxPendingErasures) {
    const auto is_dirty = [](const auto& drive) {
      return drive->metadata_writer().has_unsynced_changes();
    };
    const bool has_changes = next_.any() || std::ranges::any_of(drives_, is_dirty);
    const Time due = std::min(next_due_, has_changes ? last_start_ + kSyncInterval : Time::max());
    if (now < due) return due;
  }
  std::swap(running_, next_);
  running_waiters_ = std::exchange(next_waiters_, {});
  next_due_ = Time::max();
  syncing_ = true;
  last_start_ = now;
  ++sequence_;
  for (const auto& drive : drives_) drive->sync(sequence_);
  return drives_.empty() ? now : Time::max();
}

}  // namespace tiffin::store

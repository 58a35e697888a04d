// Schedules syncs of the drives, and tracks the keys whose removed or replaced values could still
// reappear after a power loss.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "storage/disk/drive.h"
#include "storage/store/erased_keys.h"
#include "util/clock.h"

namespace tiffin::store {

using Drives = std::vector<std::unique_ptr<disk::Drive>>;

// The hash of a key without its namespace. A collision only makes a call wait for an extra sync.
using KeyHash = std::size_t;
inline KeyHash hash_key(std::string_view key) { return std::hash<std::string_view>()(key); }

class Durability {
 public:
  explicit Durability(const Drives& drives) : drives_(drives) {}

  void record_erasure(KeyHash key, std::size_t drive) {
    next_.keys.add(key, std::uint64_t{1} << drive);
  }
  void record_invalidation() { next_.all_keys = UINT64_MAX; }
  // These count the replaced values of a key that are still kept on disk.
  void add_old_value(KeyHash key) { old_values_.insert(key); }
  void remove_old_value(KeyHash key) { old_values_.erase(old_values_.find(key)); }
  bool has_old_value(KeyHash key) const { return old_values_.contains(key); }
  // Whether a crash could bring back a removed or replaced value: of any key, or of `key`.
  bool any_at_risk() const {
    return next_.any() || running_.any() || failed_.any() || !old_values_.empty();
  }
  bool at_risk(std::string_view key) const;
  // Bit masks of the drives that have failed to sync an erasure: of any key, or of `key`.
  std::uint64_t failed_drives() const { return failed_drives_; }
  std::uint64_t failed_drives_of(KeyHash key) const { return failed_.drives_of(key); }

  // Calls back once a sync of all record changes so far has ended. Callers share syncs.
  void after_sync(std::function<void()> callback) { next_waiters_.push_back(std::move(callback)); }
  // Starts the next sync by `due`, or as soon after that as the running sync ends.
  void sync_by(Time due) { next_due_ = std::min(next_due_, due); }
  std::uint64_t next_sequence() const { return sequence_ + 1; }
  // The number of syncs that failed on at least one drive.
  std::uint64_t failures() const { return failures_; }
  std::size_t waiters() const { return next_waiters_.size() + running_waiters_.size(); }
  // Whether the running sync has taken so long that no more writes should queue behind it.
  bool stalled(Time now) const;

  // If the running sync has ended, passes its sequence to `on_end` and then runs its callbacks.
  void process_completions(const std::function<void(std::uint64_t)>& on_end);
  // Starts a sync if one is due, and returns when to call again if no I/O completes before.
  Time advance(Time now);

 private:
  // Erased keys, each with a bit mask of drives. `all_keys` is the mask for invalidations.
  struct Erasures {
    bool any() const { return all_keys != 0 || keys.size() > 0; }
    std::uint64_t drives_of(KeyHash key) const { return all_keys | keys.drives_of(key); }

    ErasedKeys keys;
    std::uint64_t all_keys = 0;
  };

  void keep_failed_erasures();

  const Drives& drives_;
  Erasures next_;
  Erasures running_;
  Erasures failed_;  // Failed erasures, which their drives retry with each sync.
  std::uint64_t failed_drives_ = 0;
  std::unordered_multiset<KeyHash> old_values_;
  std::vector<std::function<void()>> next_waiters_;
  std::vector<std::function<void()>> running_waiters_;
  Time next_due_ = Time::max();
  bool syncing_ = false;
  std::uint64_t sequence_ = 0;
  std::uint64_t failures_ = 0;
  Time last_start_ = Clock::now();
};

}  // namespace tiffin::store

// Keeps a replaced value on disk until its successor is durable, so that one of them survives a
// crash. If the successor cannot be written, the old value is dropped unless it is a hard pin; the
// waiting calls then fail, because a restart would bring that value back.
#pragma once

#include <functional>
#include <list>
#include <unordered_map>

#include "storage/store/disk_index.h"

namespace tiffin::store {

class Overwrites {
 public:
  Overwrites(const ObjectTable& objects, DiskIndex& disk_index, Durability& durability)
      : objects_(objects), disk_index_(disk_index), durability_(durability) {}

  // Call it before `successor` takes the key of `slot`. It also inherits the old values of `slot`.
  void keep_old(Slot slot, Slot successor);
  bool is_successor(Slot slot) const { return by_successor_.contains(slot); }
  // These apply to the old values that `successor` has replaced.
  void drop_old(Slot successor);
  void hide_old(Slot successor);

  // Calls back once the records of these keys' old values are erased, or when that is impossible.
  void after_old_values(std::vector<KeyHash> keys, std::function<void(Status)> callback);
  std::size_t waiters() const { return waiters_.size(); }

  void on_sync_end() { needs_review_ = true; }
  // `skips` is the total number of skipped writes, and `reason` is the cause of the latest.
  void advance(std::uint64_t skips, const Error& reason);

 private:
  struct OldValues {
    KeyHash key = 0;
    std::vector<DiskIndex::DetachedCopy> copies;
    bool is_stuck = false;  // No work in progress will make the successor durable.
  };
  struct Waiter {
    std::vector<KeyHash> keys;
    std::uint64_t last_version;
    std::function<void(Status)> callback;
  };

  // Drops the old values of durable successors, and those of stuck ones except for hard pins.
  void review();
  void discard(KeyHash key, const DiskIndex::DetachedCopy& copy);
  void notify_waiters(const Error& reason);

  const ObjectTable& objects_;
  DiskIndex& disk_index_;
  Durability& durability_;
  std::unordered_map<Slot, OldValues> by_successor_;
  std::list<Waiter> waiters_;
  std::uint64_t skips_seen_ = 0;
  bool needs_review_ = false;
  bool has_stuck_ = false;
};

}  // namespace tiffin::store

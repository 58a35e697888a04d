// Keeps a replaced value on disk until its successor is durable, so that a crash leaves one of
// them.
//
// If the successor cannot be written, the old value goes, unless it is a hard pin. Those who wait
// are then told that a restart could bring it back.
#pragma once

#include <functional>
#include <list>
#include <unordered_map>

#include "storage/store/ledger.h"

namespace tiffin::store {

class Overwrites {
 public:
  Overwrites(const ObjectTable& objects, Ledger& ledger, Durability& durability)
      : objects_(objects), ledger_(ledger), durability_(durability) {}

  // `successor` is about to take the key of `slot`, and also what `slot` has replaced.
  void keep_old(Slot slot, Slot successor);
  bool is_successor(Slot slot) const { return by_successor_.contains(slot); }
  // For the values that this one has replaced.
  void drop_old(Slot successor);
  void hide_old(Slot successor);

  // Runs `then` once the records of all that these keys had before now are erased, or cannot be.
  void after_old_values(std::vector<KeyHash> keys, std::function<void(Status)> then);
  std::size_t waiters() const { return waiters_.size(); }

  void on_sync_end() { has_news_ = true; }
  // `skips` counts the writes that were given up, and `reason` is that of the last.
  void advance(std::uint64_t skips, const Error& reason);

 private:
  struct OldValues {
    KeyHash key = 0;
    std::vector<Ledger::Detached> copies;
    bool is_stuck = false;  // Nothing that is under way will make the successor durable.
  };
  struct Waiter {
    std::vector<KeyHash> keys;
    std::uint64_t last_version;
    std::function<void(Status)> then;
  };

  // Drops the old values that are no longer worth keeping.
  void review();
  void discard(KeyHash key, const Ledger::Detached& copy);
  void tell_waiters(const Error& reason);

  const ObjectTable& objects_;
  Ledger& ledger_;
  Durability& durability_;
  std::unordered_map<Slot, OldValues> by_successor_;
  std::list<Waiter> waiters_;
  std::uint64_t skips_seen_ = 0;
  bool has_news_ = false;
  bool has_stuck_ = false;
};

}  // namespace tiffin::store

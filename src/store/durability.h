// Syncs the drives, and knows which keys a loss of power could still bring back.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "base/clock.h"
#include "disk/drive.h"

namespace tiffin::store {

using Drives = std::vector<std::unique_ptr<disk::Drive>>;

class Durability {
 public:
  explicit Durability(const Drives& drives) : drives_(drives) {}

  void note_erasure(std::string_view key) { next_.keys.insert(std::hash<std::string_view>()(key)); }
  void note_invalidation() { next_.all_keys = true; }
  // Whether any erasure is unsynced; and whether one of this key may be.
  bool any_at_risk() const { return unsafe_ || next_.any() || running_.any(); }
  bool at_risk(std::string_view key) const {
    return unsafe_ || next_.covers(key) || running_.covers(key);
  }

  // Runs `then` once all changes to records so far are durable. Requests share syncs.
  void after_sync(std::function<void()> then) { next_.waiters.push_back(std::move(then)); }
  std::size_t waiters() const { return next_.waiters.size() + running_.waiters.size(); }
  // A drive has not answered for so long that no more work should pile up behind it.
  bool stalled(Time now) const;

  // Returns when to call again, apart from the drives' bell.
  Time advance(Time now);

 private:
  struct Round {
    bool any() const { return all_keys || !keys.empty(); }
    bool covers(std::string_view key) const {
      return all_keys || keys.contains(std::hash<std::string_view>()(key));
    }

    std::unordered_set<std::size_t> keys;
    bool all_keys = false;
    std::vector<std::function<void()>> waiters;
  };

  const Drives& drives_;
  Round next_;
  Round running_;
  bool syncing_ = false;
  bool unsafe_ = false;  // A drive has records that cannot be erased any more.
  std::uint64_t ticket_ = 0;
  Time last_start_ = Clock::now();
};

}  // namespace tiffin::store

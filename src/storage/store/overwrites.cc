#include "storage/store/overwrites.h"

#include <algorithm>
#include <map>

namespace tiffin::store {

void Overwrites::keep_old(Slot slot, Slot successor) {
  // This happens at start-up, when both are on disk and the successor has been verified.
  if (objects_[successor].copy == DiskCopy::kWritten) return;
  if (auto inherited = by_successor_.extract(slot)) {
    inherited.key() = successor;
    by_successor_.insert(std::move(inherited));
  }
  if (objects_[slot].copy != DiskCopy::kWritten || !disk_index_[slot].recorded ||
      !disk_index_[slot].synced)
    return;
  OldValues& old = by_successor_[successor];
  old.key = hash_key(objects_.key_of(slot));
  old.copies.push_back(disk_index_.detach(slot));
  durability_.add_old_value(old.key);
}

void Overwrites::drop_old(Slot successor) {
  const auto old = by_successor_.extract(successor);
  if (old.empty()) return;
  for (const DiskIndex::DetachedCopy& copy : old.mapped().copies) discard(old.mapped().key, copy);
  needs_review_ = true;
}

void Overwrites::hide_old(Slot successor) {
  const auto old = by_successor_.find(successor);
  if (old == by_successor_.end()) return;
  std::erase_if(old->second.copies, [&](const DiskIndex::DetachedCopy& copy) {
    const bool is_dropped = copy.state.pin != Pin::kHard;
    is_dropped ? discard(old->second.key, copy) : disk_index_.hide(copy);
    return is_dropped;
  });
  needs_review_ = true;
}

void Overwrites::after_old_values(std::vector<KeyHash> keys, std::function<void(Status)> callback) {
  std::erase_if(keys, [&](KeyHash key) { return !durability_.has_old_value(key); });
  if (keys.empty()) return callback({});
  waiters_.push_back({std::move(keys), disk_index_.last_version(), std::move(callback)});
  // A successor that is not stuck will be synced or skipped, and either triggers a review.
  needs_review_ = needs_review_ || has_stuck_;
}

void Overwrites::advance(std::uint64_t skips, const Error& reason) {
  const bool has_skipped = std::exchange(skips_seen_, skips) != skips;
  if (!std::exchange(needs_review_, false) && !has_skipped) return;
  review();
  notify_waiters(reason);
}

void Overwrites::review() {
  std::map<std::uint64_t, bool> stuck_groups;
  has_stuck_ = false;
  for (auto next = by_successor_.begin(); next != by_successor_.end();) {
    const Slot slot = next->first;
    OldValues& old = next->second;
    const auto [group, is_new] = stuck_groups.try_emplace(disk_index_[slot].group);
    if (is_new) group->second = disk_index_.has_skipped_member(group->first);
    const bool is_durable = disk_index_.is_durable(slot);
    old.is_stuck = !is_durable && (objects_[slot].copy == DiskCopy::kNone || group->second ||
                                   disk_index_.is_on_failed_drive(slot));
    has_stuck_ = has_stuck_ || old.is_stuck;
    std::erase_if(old.copies, [&](const DiskIndex::DetachedCopy& copy) {
      const bool is_dropped = is_durable || (old.is_stuck && copy.state.pin != Pin::kHard);
      if (is_dropped) discard(old.key, copy);
      return is_dropped;
    });
    next = old.copies.empty() ? by_successor_.erase(next) : std::next(next);
  }
}

void Overwrites::discard(KeyHash key, const DiskIndex::DetachedCopy& copy) {
  disk_index_.discard(copy, key);
  durability_.remove_old_value(key);
}

void Overwrites::notify_waiters(const Error& reason) {
  if (waiters_.empty()) return;
  std::unordered_multimap<KeyHash, const OldValues*> by_key;
  for (const auto& [slot, old] : by_successor_) by_key.emplace(old.key, &old);
  std::vector<std::pair<std::function<void(Status)>, bool>> ended;
  waiters_.remove_if([&](Waiter& waiter) {
    bool is_stuck = false;
    for (const KeyHash key : waiter.keys) {
      for (auto [next, end] = by_key.equal_range(key); next != end; ++next) {
        if (next->second->copies.front().copy.version > waiter.last_version) continue;
        if (!next->second->is_stuck) return false;
        is_stuck = true;
      }
    }
    ended.emplace_back(std::move(waiter.callback), is_stuck);
    return true;
  });
  for (const auto& [callback, is_stuck] : ended) {
    callback(is_stuck ? fail(reason.code,
                             "done in memory, but a restart would bring back the hard-pinned value "
                             "before it, because {}",
                             reason.message)
                      : Status());
  }
}

}  // namespace tiffin::store

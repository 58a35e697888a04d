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
  if (objects_[slot].copy != DiskCopy::kWritten || !ledger_[slot].recorded || !ledger_[slot].synced)
    return;
  OldValues& old = by_successor_[successor];
  old.key = hash_key(objects_.key_of(slot));
  old.copies.push_back(ledger_.detach(slot));
  durability_.note_old_value(old.key);
}

void Overwrites::drop_old(Slot successor) {
  const auto old = by_successor_.extract(successor);
  if (old.empty()) return;
  for (const Ledger::Detached& copy : old.mapped().copies) discard(old.mapped().key, copy);
  has_news_ = true;
}

void Overwrites::hide_old(Slot successor) {
  const auto old = by_successor_.find(successor);
  if (old == by_successor_.end()) return;
  std::erase_if(old->second.copies, [&](const Ledger::Detached& copy) {
    const bool goes = copy.state.pin != Pin::kHard;
    goes ? discard(old->second.key, copy) : ledger_.hide(copy);
    return goes;
  });
  has_news_ = true;
}

void Overwrites::after_old_values(std::vector<KeyHash> keys, std::function<void(Status)> then) {
  std::erase_if(keys, [&](KeyHash key) { return !durability_.has_old_value(key); });
  if (keys.empty()) return then({});
  waiters_.push_back({std::move(keys), ledger_.last_version(), std::move(then)});
  // A successor that is not stuck will be synced or skipped, and either triggers a review.
  has_news_ = has_news_ || has_stuck_;
}

void Overwrites::advance(std::uint64_t skips, const Error& reason) {
  const bool has_skipped = std::exchange(skips_seen_, skips) != skips;
  if (!std::exchange(has_news_, false) && !has_skipped) return;
  review();
  tell_waiters(reason);
}

void Overwrites::review() {
  std::map<std::uint64_t, bool> stuck_groups;
  has_stuck_ = false;
  for (auto next = by_successor_.begin(); next != by_successor_.end();) {
    const Slot slot = next->first;
    OldValues& old = next->second;
    const auto [group, is_new] = stuck_groups.try_emplace(ledger_[slot].group);
    if (is_new) group->second = ledger_.has_skipped_member(group->first);
    const bool is_durable = ledger_.is_durable(slot);
    old.is_stuck = !is_durable && (objects_[slot].copy == DiskCopy::kNone || group->second ||
                                   ledger_.is_on_failed_drive(slot));
    has_stuck_ = has_stuck_ || old.is_stuck;
    std::erase_if(old.copies, [&](const Ledger::Detached& copy) {
      const bool goes = is_durable || (old.is_stuck && copy.state.pin != Pin::kHard);
      if (goes) discard(old.key, copy);
      return goes;
    });
    next = old.copies.empty() ? by_successor_.erase(next) : std::next(next);
  }
}

void Overwrites::discard(KeyHash key, const Ledger::Detached& copy) {
  ledger_.discard(copy, key);
  durability_.forget_old_value(key);
}

void Overwrites::tell_waiters(const Error& reason) {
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
    ended.emplace_back(std::move(waiter.then), is_stuck);
    return true;
  });
  for (const auto& [then, is_stuck] : ended) {
    then(is_stuck ? fail(reason.code,
                         "done in memory, but a restart would bring back the hard-pinned value "
                         "before it, because {}",
                         reason.message)
                  : Status());
  }
}

}  // namespace tiffin::store

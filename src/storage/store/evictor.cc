#include "storage/store/evictor.h"

#include <algorithm>

namespace tiffin::store {

using memory::ExtentId;
using memory::kNoExtent;

ExtentId Evictor::make_room(std::uint64_t size, NumaNodeId preferred,
                            const std::function<bool()>& has_entries) {
  if (slack_for_locality() > 0) evict_for_locality(size, preferred);
  ExtentId hole = placement_.find_hole(size, preferred);
  if (hole != kNoExtent && has_entries()) return hole;
  if (!worth_evicting_for(size)) return kNoExtent;

  // A demotion frees no index entry, so evict from the disk first.
  while (!has_entries() && (evict_from_disk(Exit::kIndexFull) || evict_one(Exit::kIndexFull))) {
  }
  hole = has_entries() ? clear_hole(size, preferred) : kNoExtent;
  reinstate(passed_over_);
  return hole;
}

std::uint64_t Evictor::slack_for_locality() const {
  constexpr std::uint64_t kCapacityPerSlack = 64;
  const bool applies = has_been_full_ && placement_.segment_count() > 1;
  return applies ? allocator_.capacity() / kCapacityPerSlack : 0;
}

// In a full arena, the next victim is as likely to be in any other segment as in the preferred one.
// So this evicts early, in the policy's order, until the preferred segment has a hole. Holes left
// in other segments serve later puts that prefer those. The hit ratio is at worst that of a cache
// that is smaller by slack_for_locality().
void Evictor::evict_for_locality(std::uint64_t size, NumaNodeId preferred) {
  constexpr unsigned kMaxVictims = 64;
  const std::optional<memory::SegmentId> local = placement_.segment_on(preferred);
  const auto has_hole = [&] { return allocator_.find_hole_in(*local, size) != kNoExtent; };
  if (!local || has_hole() || !worth_evicting_for(size)) return;
  for (unsigned victims = 0; victims < kMaxVictims && !has_hole(); ++victims) {
    if (allocator_.free_bytes() >= size + slack_for_locality()) break;
    if (!evict_one(Exit::kMemoryFull, Rank::kNormal)) break;
  }
  reinstate(passed_over_);
}

bool Evictor::make_room_in(const Quotas::Account& account, std::uint64_t size) {
  if (!worth_evicting_in(account, size)) return false;
  while (account.used + size > account.limit) {
    if (!evict_from(account)) return false;
  }
  return true;
}

bool Evictor::worth_evicting_in(const Quotas::Account& account, std::uint64_t size) {
  while (account.unevictable_bytes + size > account.limit) {
    if (!reclaim_invalid()) return false;
  }
  return true;
}

bool Evictor::evict_from(const Quotas::Account& account) {
  if (reclaim_invalid()) return true;
  std::vector<Slot> passed_over;
  Slot victim = Quotas::victim(account);
  for (; victim != kNoSlot && catalog_.is_held(victim); victim = Quotas::victim(account)) {
    tiers_.quotas().set_rank(victim, Rank::kKept);
    passed_over.push_back(victim);
  }
  reinstate(passed_over);
  if (victim == kNoSlot) return false;
  ++quota_evictions_;
  evict(victim, Exit::kQuota);
  return true;
}

void Evictor::evict_until_free(std::uint64_t bytes) {
  while (allocator_.free_bytes() < bytes && evict_one(Exit::kMemoryFull)) {
  }
  reinstate(passed_over_);
}

bool Evictor::evict_from_disk(Exit exit) {
  if (reclaim_invalid()) return true;
  EvictionPolicy& policy = tiers_.policy_of(Tier::kDisk);
  std::vector<Slot> passed_over;
  Slot victim = policy.victim();
  for (; victim != kNoSlot && !objects_[victim].in_memory() && catalog_.is_held(victim);
       victim = policy.victim()) {
    policy.set_rank(victim, Rank::kKept);
    passed_over.push_back(victim);
  }
  reinstate(passed_over);
  if (victim == kNoSlot) return false;
  if (objects_[victim].in_memory()) {
    catalog_.drop_disk_copy(victim, exit);
  } else {
    evict(victim, exit);
  }
  return true;
}

bool Evictor::worth_evicting_for(std::uint64_t size) {
  const Occupancy& used = objects_.occupancy();
  // An invalidated object may still count as pinned.
  while (used.kept_bytes + used.reserved_bytes + used.retired_bytes + size >
         allocator_.capacity()) {
    if (!reclaim_invalid()) return false;
  }
  return true;
}

bool Evictor::reclaim_invalid() {
  const Slot slot = objects_.spaces().any_invalid_member();
  if (slot == kNoSlot) return false;
  catalog_.unlink(slot, Exit::kInvalidated);
  return true;
}

// Evicting somewhat more than `size` usually leaves a hole that fits, or space into which to move a
// hole's neighbours. Each round that fails doubles the excess.
ExtentId Evictor::clear_hole(std::uint64_t size, NumaNodeId preferred) {
  constexpr unsigned kRoundsBeforeSweep = 3;
  std::uint64_t slack = std::min(size, footprint(allocator_.capacity() / 64));
  for (unsigned round = 1;; ++round, slack *= 2) {
    bool exhausted = false;
    ExtentId hole = placement_.find_hole(size, preferred);
    while (hole == kNoExtent && allocator_.free_bytes() < size + slack && !exhausted) {
      has_been_full_ = true;
      exhausted = !evict_one(Exit::kMemoryFull);
      hole = placement_.find_hole(size, preferred);
    }
    if (hole != kNoExtent || allocator_.free_bytes() < size) return hole;

    hole = compactor_.widen_a_hole(size);
    if (hole != kNoExtent) return hole;
    if (exhausted || round >= kRoundsBeforeSweep) {
      const Compactor::Swept swept = compactor_.sweep(size);
      if (swept.hole != kNoExtent || exhausted || !swept.eviction_could_help) return swept.hole;
    }
  }
}

bool Evictor::evict_one(Exit exit, Rank up_to) {
  if (reclaim_invalid()) return true;
  EvictionPolicy& policy = tiers_.policy_of(Tier::kMemory);
  for (Slot victim = policy.victim(); victim != kNoSlot; victim = policy.victim()) {
    if (up_to == Rank::kNormal && tiers_.is_evicted_last(victim)) return false;
    if (!catalog_.is_held(victim)) {
      if (objects_[victim].copy != DiskCopy::kWritten) {
        evict(victim, exit);
        return true;
      }
      if (catalog_.drop_memory_copy(victim, exit)) {
        ++demotions_;
        return true;
      }
    }
    policy.set_rank(victim, Rank::kKept);
    passed_over_.push_back(victim);
  }
  return false;
}

void Evictor::evict(Slot victim, Exit exit) {
  ++evictions_;
  evicted_bytes_ += objects_.size_of(victim);
  catalog_.unlink(victim, exit);
}

void Evictor::reinstate(std::vector<Slot>& passed_over) {
  for (const Slot slot : passed_over) {
    if (!objects_.is_stored(slot)) continue;
    tiers_.touch(slot);
    tiers_.rank(slot);
  }
  passed_over.clear();
}

}  // namespace tiffin::store

#include "storage/store/evictor.h"

#include <algorithm>

namespace tiffin::store {

using memory::ExtentId;
using memory::kNoExtent;

// `has_entries` returns whether the index has enough free entries for the new value.
ExtentId Evictor::make_space(std::uint64_t size, NumaNodeId preferred,
                             const std::function<bool()>& has_entries) {
  if (slack_for_locality() > 0) evict_for_locality(size, preferred);
  ExtentId hole = placement_.find_hole(size, preferred);
  if (hole != kNoExtent && has_entries()) return hole;
  if (!could_fit(size)) return kNoExtent;

  // A demotion frees no index entry, so evict from the disk first.
  while (!has_entries() &&
         (evict_from_disk(RemovalReason::kIndexFull) || evict_one(RemovalReason::kIndexFull))) {
  }
  hole = has_entries() ? make_hole(size, preferred) : kNoExtent;
  requeue_skipped(skipped_);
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
  if (!local || has_hole() || !could_fit(size)) return;
  for (unsigned victims = 0; victims < kMaxVictims && !has_hole(); ++victims) {
    if (allocator_.free_bytes() >= size + slack_for_locality()) break;
    if (!evict_one(RemovalReason::kMemoryFull, Evictability::kNormal)) break;
  }
  requeue_skipped(skipped_);
}

bool Evictor::make_space_in(const Quotas::Account& account, std::uint64_t size) {
  if (!could_fit_in(account, size)) return false;
  while (account.used + size > account.limit) {
    if (!evict_from(account)) return false;
  }
  return true;
}

bool Evictor::could_fit_in(const Quotas::Account& account, std::uint64_t size) {
  while (account.unevictable_bytes + size > account.limit) {
    if (!reclaim_invalid()) return false;
  }
  return true;
}

bool Evictor::evict_from(const Quotas::Account& account) {
  if (reclaim_invalid()) return true;
  std::vector<Slot> skipped;
  Slot victim = Quotas::victim(account);
  for (; victim != kNoSlot && catalog_.is_referenced(victim); victim = Quotas::victim(account)) {
    tiers_.quotas().set_evictability(victim, Evictability::kUnevictable);
    skipped.push_back(victim);
  }
  requeue_skipped(skipped);
  if (victim == kNoSlot) return false;
  ++quota_evictions_;
  evict(victim, RemovalReason::kQuota);
  return true;
}

void Evictor::evict_until_free(std::uint64_t bytes) {
  while (allocator_.free_bytes() < bytes && evict_one(RemovalReason::kMemoryFull)) {
  }
  requeue_skipped(skipped_);
}

bool Evictor::evict_from_disk(RemovalReason reason) {
  if (reclaim_invalid()) return true;
  EvictionPolicy& policy = tiers_.policy_of(Tier::kDisk);
  std::vector<Slot> skipped;
  Slot victim = policy.victim();
  for (; victim != kNoSlot && !objects_[victim].in_memory() && catalog_.is_referenced(victim);
       victim = policy.victim()) {
    policy.set_evictability(victim, Evictability::kUnevictable);
    skipped.push_back(victim);
  }
  requeue_skipped(skipped);
  if (victim == kNoSlot) return false;
  if (objects_[victim].in_memory()) {
    catalog_.drop_disk_copy(victim, reason);
  } else {
    evict(victim, reason);
  }
  return true;
}

bool Evictor::could_fit(std::uint64_t size) {
  const Occupancy& used = objects_.occupancy();
  // Retired bytes belong to removed objects that readers still hold. An invalidated object may
  // still count as pinned, so reclaiming it can help.
  while (used.unevictable_bytes + used.reserved_bytes + used.retired_bytes + size >
         allocator_.capacity()) {
    if (!reclaim_invalid()) return false;
  }
  return true;
}

bool Evictor::reclaim_invalid() {
  const Slot slot = objects_.namespaces().any_invalid_member();
  if (slot == kNoSlot) return false;
  catalog_.unlink(slot, RemovalReason::kInvalidated);
  return true;
}

// Evicting somewhat more than `size` usually leaves a hole that fits, or space into which to move a
// hole's neighbours. Each round that fails doubles the excess.
ExtentId Evictor::make_hole(std::uint64_t size, NumaNodeId preferred) {
  constexpr unsigned kRoundsBeforeSweep = 3;
  // The first excess, rounded up to whole allocation units. Unrelated to slack_for_locality().
  std::uint64_t slack = std::min(size, footprint(allocator_.capacity() / 64));
  for (unsigned round = 1;; ++round, slack *= 2) {
    bool exhausted = false;
    ExtentId hole = placement_.find_hole(size, preferred);
    while (hole == kNoExtent && allocator_.free_bytes() < size + slack && !exhausted) {
      has_been_full_ = true;
      exhausted = !evict_one(RemovalReason::kMemoryFull);
      hole = placement_.find_hole(size, preferred);
    }
    if (hole != kNoExtent || allocator_.free_bytes() < size) return hole;

    // grow_hole() moves only one hole's neighbours. sweep() may move every object in the arena.
    hole = compactor_.grow_hole(size);
    if (hole != kNoExtent) return hole;
    if (exhausted || round >= kRoundsBeforeSweep) {
      const Compactor::SweepResult result = compactor_.sweep(size);
      if (result.hole != kNoExtent || exhausted || !result.eviction_could_help) return result.hole;
    }
  }
}

bool Evictor::evict_one(RemovalReason reason, Evictability up_to) {
  if (reclaim_invalid()) return true;
  EvictionPolicy& policy = tiers_.policy_of(Tier::kMemory);
  for (Slot victim = policy.victim(); victim != kNoSlot; victim = policy.victim()) {
    // Soft pins and objects under a lookup lease are evicted last. kNormal spares them.
    if (up_to == Evictability::kNormal && tiers_.is_evicted_last(victim)) return false;
    if (!catalog_.is_referenced(victim)) {
      if (objects_[victim].copy != DiskCopy::kWritten) {
        evict(victim, reason);
        return true;
      }
      // Clients take references without a lock, so this can still fail. evict() cannot, because a
      // removed object's memory is kept until its readers release it.
      if (catalog_.drop_memory_copy(victim, reason)) {
        ++demotions_;
        return true;
      }
    }
    policy.set_evictability(victim, Evictability::kUnevictable);
    skipped_.push_back(victim);
  }
  return false;
}

void Evictor::evict(Slot victim, RemovalReason reason) {
  ++evictions_;
  evicted_bytes_ += objects_.size_of(victim);
  catalog_.unlink(victim, reason);
}

void Evictor::requeue_skipped(std::vector<Slot>& skipped) {
  for (const Slot slot : skipped) {
    if (!objects_.is_stored(slot)) continue;
    tiers_.touch(slot);
    tiers_.update_evictability(slot);
  }
  skipped.clear();
}

}  // namespace tiffin::store

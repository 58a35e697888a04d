#include "storage/store/evictor.h"

#include <algorithm>
#include <vector>

namespace tiffin::store {

using memory::ExtentId;
using memory::kNoExtent;

Evictor::Evictor(Catalog& catalog, memory::Allocator& allocator, const Placement& placement,
                 Compactor& compactor)
    : catalog_(catalog),
      allocator_(allocator),
      placement_(placement),
      compactor_(compactor),
      hole_maker_(allocator, placement, compactor, [this](Evictability up_to, WorkBudget& budget) {
        has_been_full_ = true;
        return evict_one(RemovalReason::kMemoryFull, up_to, budget);
      }) {}

// `has_entries` returns whether the index has enough free entries for the new value.
Space Evictor::make_space(std::uint64_t size, NumaNodeId preferred,
                          const std::function<bool()>& has_entries, WorkBudget& budget) {
  if (!hole_maker_.is_making(size)) {
    if (slack_for_locality() > 0) evict_for_locality(size, preferred, budget);
    evict_to_avoid_moves(size, budget);
    if (hole_maker_.is_busy()) evict_for_own_size(size, budget);
    const ExtentId hole = placement_.find_hole(size, preferred);
    if (hole != kNoExtent && has_entries()) return {hole};
    if (budget.is_unlimited()) hole_maker_.abandon(budget);
  }
  if (!hole_maker_.is_busy() && !requeue_skipped(budget)) return {.is_pending = true};

  Space space;
  Progress fits = could_fit(size, budget);
  if (fits == Progress::kDone) fits = evict_for_entries(has_entries, budget);
  if (fits == Progress::kDone) {
    space = make_hole(size, preferred, budget);
  } else {
    space.is_pending =
        fits == Progress::kPending || (hole_maker_.is_making(size) && !hole_maker_.abandon(budget));
  }
  WorkBudget requeue_budget;
  if (!hole_maker_.is_busy()) requeue_skipped(requeue_budget);
  return space;
}

ExtentId Evictor::make_space(std::uint64_t size, NumaNodeId preferred,
                             const std::function<bool()>& has_entries) {
  WorkBudget budget = WorkBudget::unlimited();
  return make_space(size, preferred, has_entries, budget).hole;
}

bool Evictor::maintain(WorkBudget& budget) {
  hole_maker_.maintain(budget);
  return hole_maker_.is_busy() || !requeue_skipped(budget);
}

std::uint64_t Evictor::slack_for_locality() const {
  constexpr std::uint64_t kCapacityPerSlack = 64;
  const bool applies = has_been_full_ && placement_.segment_count() > 1;
  return applies ? allocator_.capacity() / kCapacityPerSlack : 0;
}

// In a full arena, the next victim is as likely to be in any other segment as in the preferred one.
// So this evicts early, in the policy's order, until the preferred segment has a hole. Holes left
// in other segments serve later puts that prefer those. The hit ratio is at worst that of a cache
// that is smaller by the slack.
void Evictor::evict_for_locality(std::uint64_t size, NumaNodeId preferred, WorkBudget& budget) {
  const std::optional<memory::SegmentId> local = placement_.segment_on(preferred);
  if (!local) return;
  const auto has_hole = [&] { return allocator_.find_hole_in(*local, size) != kNoExtent; };
  evict_early(size, size + slack_for_locality() + slack_for_moves_, has_hole, budget);
}

// With a few sizes that do not divide each other, a nearly full arena moves several bytes for each
// that it stores. Leaving more of it in holes lets neighbours' holes merge instead. The slack grows
// with the bytes moved and shrinks with those stored, so it settles where 1/32 as much is
// moved as stored.
void Evictor::evict_to_avoid_moves(std::uint64_t size, WorkBudget& budget) {
  constexpr std::uint64_t kCapacityPerSlack = 8;
  constexpr std::uint64_t kSlackPerMovedByte = 4;
  constexpr std::uint64_t kStoredBytesPerSlack = 8;
  const std::uint64_t moved =
      compactor_.moved_bytes() - std::exchange(moved_bytes_seen_, compactor_.moved_bytes());
  slack_for_moves_ = std::min(slack_for_moves_ + (kSlackPerMovedByte * moved),
                              allocator_.capacity() / kCapacityPerSlack);
  slack_for_moves_ -= std::min(slack_for_moves_, size / kStoredBytesPerSlack);
  if (hole_maker_.free_bytes() >= slack_for_moves_ || !hole_maker_.is_small(size)) return;
  const auto has_hole = [&] { return allocator_.find_hole(size) != kNoExtent; };
  evict_early(size, slack_for_moves_, has_hole, budget);
}

// Evicts a few objects until there is a hole or `max_free_bytes` are free. It spares those that are
// evicted last, and evicts nothing for a value that cannot fit.
template <class HasHole>
void Evictor::evict_early(std::uint64_t size, std::uint64_t max_free_bytes, HasHole has_hole,
                          WorkBudget& budget) {
  constexpr unsigned kMaxVictims = 64;
  WorkBudget own;
  if (has_hole() || could_fit(size, own) != Progress::kDone) return;
  for (unsigned victims = 0; victims < kMaxVictims && !has_hole(); ++victims) {
    if (hole_maker_.free_bytes() >= max_free_bytes) break;
    if (evict_one(RemovalReason::kMemoryFull, Evictability::kNormal, own) != Progress::kDone) break;
  }
  if (!hole_maker_.is_busy()) requeue_skipped(own);
  budget.spend(own.spent());
}

// Otherwise a stream of small puts could use up the bytes that are being freed for a large one.
void Evictor::evict_for_own_size(std::uint64_t size, WorkBudget& budget) {
  const std::uint64_t wanted = hole_maker_.wanted_bytes();
  if (wanted == 0 || !hole_maker_.is_small(size)) return;
  const std::uint64_t target = std::min(hole_maker_.free_bytes(), wanted) + size;
  while (hole_maker_.free_bytes() < target && !budget.is_spent() &&
         evict_one(RemovalReason::kMemoryFull, Evictability::kNormal, budget) == Progress::kDone) {
  }
}

// A demotion frees no index entry, so this evicts from the disk first.
Progress Evictor::evict_for_entries(const std::function<bool()>& has_entries, WorkBudget& budget) {
  while (!has_entries()) {
    Progress evicted = evict_from_disk(RemovalReason::kIndexFull);
    if (evicted == Progress::kFailed) evicted = evict_from_memory_for_entry();
    if (evicted == Progress::kFailed) return evicted;
    budget.spend(evicted == Progress::kPending ? WorkBudget::kSliceSteps : 1);
    if (budget.is_spent() && !has_entries()) return Progress::kPending;
  }
  return Progress::kDone;
}

// Dropping the disk copy of a value that is also in memory does not affect its readers.
VictimSearch::Step Evictor::find_victim(Tier tier, VictimSearch& search) {
  EvictionPolicy& policy = tiers_.policy_of(tier);
  const auto skip = [&](Slot slot) {
    if ((tier == Tier::kDisk && objects_[slot].in_memory()) || !catalog_.is_referenced(slot))
      return false;
    policy.set_evictability(slot, Evictability::kUnevictable);
    return true;
  };
  return search.advance([&] { return policy.victim(); }, skip);
}

Progress Evictor::evict_from_memory_for_entry() {
  const VictimSearch::Step step = find_victim(Tier::kMemory, entry_search_);
  WorkBudget budget;
  const Progress evicted = step.progress == Progress::kDone
                               ? evict_one(RemovalReason::kIndexFull, Evictability::kLast, budget)
                               : step.progress;
  requeue(step.skipped);
  return evicted;
}

// A small value nearly always gets its hole from a few evictions, and then needs no task.
Space Evictor::make_hole(std::uint64_t size, NumaNodeId preferred, WorkBudget& budget) {
  if (hole_maker_.is_making(size)) return hole_maker_.advance(size, preferred, budget);
  const std::uint64_t target = size + hole_maker_.slack_for(size) + hole_maker_.wanted_bytes();
  ExtentId hole = placement_.find_hole(size, preferred);
  while (hole == kNoExtent && hole_maker_.is_small(size) && hole_maker_.free_bytes() < target &&
         !budget.is_spent()) {
    has_been_full_ = true;
    if (evict_one(RemovalReason::kMemoryFull, Evictability::kLast, budget) != Progress::kDone)
      break;
    hole = placement_.find_hole(size, preferred);
  }
  if (hole != kNoExtent) return {hole};
  if (hole_maker_.is_busy()) return {.is_pending = true};
  return hole_maker_.advance(size, preferred, budget);
}

Progress Evictor::make_space_in(const Quotas::Account& account, QuotaBound bound,
                                std::uint64_t size, WorkBudget& budget) {
  if (const Progress fits = could_fit_in(account, bound, size, budget); fits != Progress::kDone)
    return fits;
  for (const Quotas::Account* each = &account; each != nullptr; each = each->parent) {
    while (each->total.bytes + size > each->*bound) {
      if (budget.is_spent()) return Progress::kPending;
      const Progress evicted = evict_from(*each);
      if (evicted == Progress::kFailed) return evicted;
      budget.spend(evicted == Progress::kPending ? WorkBudget::kSliceSteps : 1);
    }
  }
  return Progress::kDone;
}

Progress Evictor::could_fit_in(const Quotas::Account& account, QuotaBound bound, std::uint64_t size,
                               WorkBudget& budget) {
  const auto fits = [&] {
    for (const Quotas::Account* each = &account; each != nullptr; each = each->parent) {
      if (each->total.unevictable_bytes + size > each->*bound) return false;
    }
    return true;
  };
  return reclaim_until(std::ref(fits), budget);
}

Progress Evictor::evict_from(const Quotas::Account& account) {
  if (reclaim_invalid()) return Progress::kDone;
  const auto skip = [&](Slot slot) {
    if (!catalog_.is_referenced(slot)) return false;
    tiers_.quotas().set_evictability(slot, Evictability::kUnevictable);
    return true;
  };
  const VictimSearch::Step step =
      account.search.advance([&] { return Quotas::victim(account); }, skip);
  requeue(step.skipped);
  if (step.progress != Progress::kDone) return step.progress;
  ++quota_evictions_;
  evict(step.victim, RemovalReason::kQuota);
  return Progress::kDone;
}

void Evictor::evict_until_free(std::uint64_t bytes) {
  WorkBudget budget = WorkBudget::unlimited();
  while (allocator_.free_bytes() < bytes &&
         evict_one(RemovalReason::kMemoryFull, Evictability::kLast, budget) == Progress::kDone) {
  }
  requeue_skipped(budget);
}

Progress Evictor::evict_from_disk(RemovalReason reason) {
  if (reclaim_invalid()) return Progress::kDone;
  const VictimSearch::Step step = find_victim(Tier::kDisk, disk_search_);
  requeue(step.skipped);
  if (step.progress != Progress::kDone) return step.progress;
  if (objects_[step.victim].in_memory()) {
    catalog_.drop_disk_copy(step.victim, reason);
  } else {
    evict(step.victim, reason);
  }
  return Progress::kDone;
}

Progress Evictor::could_fit(std::uint64_t size, WorkBudget& budget) {
  // Retired bytes belong to removed objects that readers still hold.
  return reclaim_until(
      [this, size] {
        const Occupancy& used = objects_.occupancy();
        return used.unevictable_bytes + used.reserved_bytes + used.retired_bytes + size <=
               allocator_.capacity();
      },
      budget);
}

// An invalidated object may still count as pinned, so reclaiming it can make a value fit.
Progress Evictor::reclaim_until(const std::function<bool()>& is_enough, WorkBudget& budget) {
  while (!is_enough()) {
    if (!reclaim_invalid()) return Progress::kFailed;
    budget.spend();
    if (budget.is_spent()) return Progress::kPending;
  }
  return Progress::kDone;
}

bool Evictor::reclaim_invalid() {
  const Slot slot = objects_.namespaces().any_invalid_member();
  if (slot == kNoSlot) return false;
  catalog_.unlink(slot, RemovalReason::kInvalidated);
  return true;
}

Progress Evictor::evict_one(RemovalReason reason, Evictability up_to, WorkBudget& budget) {
  budget.spend();
  if (reclaim_invalid()) return Progress::kDone;
  EvictionPolicy& policy = tiers_.policy_of(Tier::kMemory);
  for (Slot victim = policy.victim(); victim != kNoSlot; victim = policy.victim()) {
    // Soft pins and objects under a lookup lease are evicted last. kNormal spares them.
    if (up_to == Evictability::kNormal && tiers_.is_evicted_last(victim)) break;
    if (!catalog_.is_referenced(victim)) {
      if (objects_[victim].copy != DiskCopy::kWritten) {
        evict(victim, reason);
        return Progress::kDone;
      }
      // Clients take references without a lock, so this can still fail. evict() cannot, because a
      // removed object's memory is kept until its readers release it.
      if (catalog_.drop_memory_copy(victim, reason)) {
        ++demotions_;
        return Progress::kDone;
      }
    }
    policy.set_evictability(victim, Evictability::kUnevictable);
    skipped_.push_back(victim);
    budget.spend();
    if (budget.is_spent()) return Progress::kPending;
  }
  return Progress::kFailed;
}

void Evictor::evict(Slot victim, RemovalReason reason) {
  ++evictions_;
  evicted_bytes_ += objects_.size_of(victim);
  catalog_.unlink(victim, reason);
}

void Evictor::requeue(std::span<const Slot> skipped) {
  for (const Slot slot : skipped) {
    if (!objects_.is_stored(slot)) continue;
    tiers_.touch(slot);
    tiers_.update_evictability(slot);
  }
}

bool Evictor::requeue_skipped(WorkBudget& budget) {
  for (; !skipped_.empty() && !budget.is_spent(); skipped_.pop_front(), budget.spend())
    requeue({&skipped_.front(), 1});
  return skipped_.empty();
}

}  // namespace tiffin::store

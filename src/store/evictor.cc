#include "store/evictor.h"

#include <algorithm>

namespace tiffin::store {

using memory::ExtentId;
using memory::kNoExtent;

ExtentId Evictor::make_room(std::uint64_t size, const std::function<bool()>& has_entries) {
  ExtentId hole = allocator_.find_hole(size);
  if (hole != kNoExtent && has_entries()) return hole;
  if (!worth_evicting_for(size)) return kNoExtent;

  while (!has_entries() && evict_one()) {
  }
  hole = has_entries() ? clear_hole(size) : kNoExtent;
  for (const Slot slot : passed_over_) {
    catalog_.policy().touch(slot);
    catalog_.rank(slot);
  }
  passed_over_.clear();
  return hole;
}

bool Evictor::worth_evicting_for(std::uint64_t size) {
  const Occupancy& used = catalog_.occupancy();
  // An invalidated object may still count as pinned.
  while (used.kept_bytes + used.reserved_bytes + used.retired_bytes + size >
         allocator_.capacity()) {
    if (!reclaim_invalid()) return false;
  }
  return true;
}

bool Evictor::reclaim_invalid() {
  const Slot slot = catalog_.spaces().any_invalid_member();
  if (slot == kNoSlot) return false;
  catalog_.unlink(slot);
  return true;
}

// Some free bytes beyond `size` usually leave a hole that fits, or places to move its neighbours
// to. Each round that fails evicts for twice as many.
ExtentId Evictor::clear_hole(std::uint64_t size) {
  constexpr unsigned kRoundsBeforeSweep = 3;
  std::uint64_t slack = std::min(size, footprint(allocator_.capacity() / 64));
  for (unsigned round = 1;; ++round, slack *= 2) {
    bool exhausted = false;
    ExtentId hole = allocator_.find_hole(size);
    while (hole == kNoExtent && allocator_.free_bytes() < size + slack && !exhausted) {
      exhausted = !evict_one();
      hole = allocator_.find_hole(size);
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

bool Evictor::evict_one() {
  if (reclaim_invalid()) return true;
  for (Slot victim = catalog_.policy().victim(); victim != kNoSlot;
       victim = catalog_.policy().victim()) {
    if (readers_.hold(victim)) {
      catalog_.policy().set_rank(victim, Rank::kKept);
      passed_over_.push_back(victim);
      continue;
    }
    ++evictions_;
    evicted_bytes_ += catalog_.size_of(victim);
    catalog_.unlink(victim);
    return true;
  }
  return false;
}

}  // namespace tiffin::store

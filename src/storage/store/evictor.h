// Frees memory and disk space: first from invalidated objects, then by eviction, and in memory
// finally by compaction.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <span>

#include "storage/store/catalog.h"
#include "storage/store/hole_maker.h"
#include "storage/store/victim_search.h"

namespace tiffin::store {

// Which bound of a quota a new value must stay within.
using QuotaBound = std::uint64_t Quotas::Account::*;
inline constexpr QuotaBound kWithinShare = &Quotas::Account::share;
// For a value that is moving here. It still counts on the node that it comes from.
inline constexpr QuotaBound kWithinLimit = &Quotas::Account::limit;

class Evictor {
 public:
  Evictor(Catalog& catalog, memory::Allocator& allocator, const Placement& placement,
          Compactor& compactor);
  Evictor(const Evictor&) = delete;
  Evictor& operator=(const Evictor&) = delete;

  // Evicts until there is a hole of `size` and `has_entries` returns true. It finds no hole if too
  // much is unevictable or immovable. The NUMA preference never causes a failure.
  Space make_space(std::uint64_t size, NumaNodeId preferred,
                   const std::function<bool()>& has_entries, WorkBudget& budget);
  // The same, however long it takes. Returns the hole, or kNoExtent.
  memory::ExtentId make_space(std::uint64_t size, NumaNodeId preferred,
                              const std::function<bool()>& has_entries);
  // Call it in each turn. Returns whether the next turn should come at once.
  bool maintain(WorkBudget& budget);
  // make_space() may evict to get a hole on the preferred NUMA node while less than this is free
  // beyond the value's size. It is 0 with one segment, and until the arena has first been full.
  std::uint64_t slack_for_locality() const;
  // make_space() evicts instead of moving objects while less than this is free.
  std::uint64_t slack_for_moves() const { return footprint(slack_for_moves_); }

  // Evicts until `size` more bytes fit in the quota and in those that enclose it.
  Progress make_space_in(const Quotas::Account& account, QuotaBound bound, std::uint64_t size,
                         WorkBudget& budget);
  // Like could_fit(), but for those quotas.
  Progress could_fit_in(const Quotas::Account& account, QuotaBound bound, std::uint64_t size,
                        WorkBudget& budget);
  // Evicts one object of the namespace. Fails if none is evictable.
  Progress evict_from(const Quotas::Account& account);

  // Stops early if nothing more is evictable.
  void evict_until_free(std::uint64_t bytes);
  // Evicts one object from the disk tier. Fails if none is evictable.
  Progress evict_from_disk(RemovalReason reason = RemovalReason::kDiskFull);

  // Whether `size` would be free after evicting everything that is neither pinned nor leased.
  Progress could_fit(std::uint64_t size, WorkBudget& budget);

  // Frees one object of an invalidated namespace, if there is one.
  bool reclaim_invalid();

  std::uint64_t demotions() const { return demotions_; }
  std::uint64_t evictions() const { return evictions_; }
  std::uint64_t quota_evictions() const { return quota_evictions_; }
  std::uint64_t evicted_bytes() const { return evicted_bytes_; }

 private:
  void evict_for_locality(std::uint64_t size, NumaNodeId preferred, WorkBudget& budget);
  void evict_to_avoid_moves(std::uint64_t size, WorkBudget& budget);
  template <class HasHole>
  void evict_early(std::uint64_t size, std::uint64_t max_free_bytes, HasHole has_hole,
                   WorkBudget& budget);
  void evict_for_own_size(std::uint64_t size, WorkBudget& budget);
  Progress evict_for_entries(const std::function<bool()>& has_entries, WorkBudget& budget);
  VictimSearch::Step find_victim(Tier tier, VictimSearch& search);
  Progress evict_from_memory_for_entry();
  Space make_hole(std::uint64_t size, NumaNodeId preferred, WorkBudget& budget);
  Progress reclaim_until(const std::function<bool()>& is_enough, WorkBudget& budget);
  // If `up_to` is kNormal, objects with Evictability::kLast are not evicted.
  Progress evict_one(RemovalReason reason, Evictability up_to, WorkBudget& budget);
  void evict(Slot victim, RemovalReason reason);
  void requeue(std::span<const Slot> skipped);
  // Returns whether `skipped_` is empty afterwards.
  bool requeue_skipped(WorkBudget& budget);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  Tiers& tiers_ = catalog_.tiers();
  memory::Allocator& allocator_;
  const Placement& placement_;
  const Compactor& compactor_;
  HoleMaker hole_maker_;
  std::uint64_t slack_for_moves_ = 0;
  std::uint64_t moved_bytes_seen_ = 0;  // The compactor's count when that slack was last updated.
  // Victims that were referenced. They are out of the policy's order until the hole has been made.
  std::deque<Slot> skipped_;
  VictimSearch entry_search_;
  VictimSearch disk_search_;
  bool has_been_full_ = false;
  std::uint64_t demotions_ = 0;
  std::uint64_t evictions_ = 0;
  std::uint64_t quota_evictions_ = 0;
  std::uint64_t evicted_bytes_ = 0;
};

}  // namespace tiffin::store

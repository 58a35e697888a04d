// Frees memory and disk space: first from invalidated objects, then by eviction, and in memory
// finally by compaction.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "storage/store/catalog.h"
#include "storage/store/compactor.h"
#include "storage/store/placement.h"

namespace tiffin::store {

class Evictor {
 public:
  Evictor(Catalog& catalog, memory::Allocator& allocator, const Placement& placement,
          Compactor& compactor)
      : catalog_(catalog), allocator_(allocator), placement_(placement), compactor_(compactor) {}

  // Evicts until there is a hole of `size` and `has_entries` returns true. Returns the hole, or
  // kNoExtent if too much is unevictable. The NUMA preference never causes a failure.
  memory::ExtentId make_space(std::uint64_t size, NumaNodeId preferred,
                              const std::function<bool()>& has_entries);
  // make_space() may evict to get a hole on the preferred NUMA node while less than this is free
  // beyond the value's size. It is 0 with one segment, and until the arena has first been full.
  std::uint64_t slack_for_locality() const;

  // Evicts from the namespace until `size` more bytes fit in its quota. Returns false if it cannot.
  bool make_space_in(const Quotas::Account& account, std::uint64_t size);
  // Like could_fit(), but for the quota.
  bool could_fit_in(const Quotas::Account& account, std::uint64_t size);
  // Evicts one object of the namespace. Returns false if none is evictable.
  bool evict_from(const Quotas::Account& account);

  // Stops early if nothing more is evictable.
  void evict_until_free(std::uint64_t bytes);
  // Evicts one object from the disk tier. Returns false if none is evictable.
  bool evict_from_disk(RemovalReason reason = RemovalReason::kDiskFull);

  // Whether `size` would be free after evicting everything that is neither pinned nor leased.
  bool could_fit(std::uint64_t size);

  // Frees one object of an invalidated namespace, if there is one.
  bool reclaim_invalid();

  std::uint64_t demotions() const { return demotions_; }
  std::uint64_t evictions() const { return evictions_; }
  std::uint64_t quota_evictions() const { return quota_evictions_; }
  std::uint64_t evicted_bytes() const { return evicted_bytes_; }

 private:
  void evict_for_locality(std::uint64_t size, NumaNodeId preferred);
  memory::ExtentId make_hole(std::uint64_t size, NumaNodeId preferred);
  // If `up_to` is kNormal, objects with Evictability::kLast are not evicted.
  bool evict_one(RemovalReason reason, Evictability up_to = Evictability::kLast);
  void evict(Slot victim, RemovalReason reason);
  void requeue_skipped(std::vector<Slot>& skipped);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  Tiers& tiers_ = catalog_.tiers();
  memory::Allocator& allocator_;
  const Placement& placement_;
  Compactor& compactor_;
  std::vector<Slot> skipped_;  // Victims that were referenced, during one make_space().
  bool has_been_full_ = false;
  std::uint64_t demotions_ = 0;
  std::uint64_t evictions_ = 0;
  std::uint64_t quota_evictions_ = 0;
  std::uint64_t evicted_bytes_ = 0;
};

}  // namespace tiffin::store

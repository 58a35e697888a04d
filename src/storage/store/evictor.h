// Makes room for a put: first from invalidated objects, then by eviction, then by compaction.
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

  // A hole of `size` for Placement::take(), with `has_entries` true as well; or kNoExtent while too
  // much is held. The preference never makes it fail.
  memory::ExtentId make_room(std::uint64_t size, NumaNodeId preferred,
                             const std::function<bool()>& has_entries);
  // make_room() may evict to find a hole on the preferred node while less than this is free beyond
  // the value. It is 0 with one segment, and until the arena has been full.
  std::uint64_t slack_for_locality() const;

  // Evicts from the namespace until `size` more is within its quota. False while too much is held.
  bool make_room_in(const Quotas::Account& account, std::uint64_t size);
  // Like worth_evicting_for(), within the quota.
  bool worth_evicting_in(const Quotas::Account& account, std::uint64_t size);
  // Evicts one object of the namespace, if any may go.
  bool evict_from(const Quotas::Account& account);

  // Stops short if the rest is held.
  void evict_until_free(std::uint64_t bytes);
  // Frees some room on a drive.
  bool evict_from_disk(Exit exit = Exit::kDiskFull);

  // False if `size` would not be free even with all evicted that is neither pinned nor leased.
  bool worth_evicting_for(std::uint64_t size);

  // Frees one object of an invalidated namespace, if there is one.
  bool reclaim_invalid();

  std::uint64_t demotions() const { return demotions_; }
  std::uint64_t evictions() const { return evictions_; }
  std::uint64_t quota_evictions() const { return quota_evictions_; }
  std::uint64_t evicted_bytes() const { return evicted_bytes_; }

 private:
  void evict_for_locality(std::uint64_t size, NumaNodeId preferred);
  memory::ExtentId clear_hole(std::uint64_t size, NumaNodeId preferred);
  // With `up_to` kNormal, it leaves what is to be evicted last.
  bool evict_one(Exit exit, Rank up_to = Rank::kLast);
  void evict(Slot victim, Exit exit);
  void reinstate(std::vector<Slot>& passed_over);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  Tiers& tiers_ = catalog_.tiers();
  memory::Allocator& allocator_;
  const Placement& placement_;
  Compactor& compactor_;
  std::vector<Slot> passed_over_;  // Victims that were being read, during one make_room().
  bool has_been_full_ = false;
  std::uint64_t demotions_ = 0;
  std::uint64_t evictions_ = 0;
  std::uint64_t quota_evictions_ = 0;
  std::uint64_t evicted_bytes_ = 0;
};

}  // namespace tiffin::store

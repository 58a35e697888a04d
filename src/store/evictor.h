// Makes room for a put: first from invalidated objects, then by eviction, then by compaction.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "store/catalog.h"
#include "store/compactor.h"

namespace tiffin::store {

class Evictor {
 public:
  Evictor(Catalog& catalog, memory::Allocator& allocator, Compactor& compactor)
      : catalog_(catalog), allocator_(allocator), compactor_(compactor) {}

  // A hole of `size`, with `has_entries` true as well; or kNoExtent while too much is held.
  memory::ExtentId make_room(std::uint64_t size, const std::function<bool()>& has_entries);

  // Takes `size` of a hole that make_room() gave.
  memory::ExtentId take(memory::ExtentId hole, std::uint64_t size);
  // From now on, large values start on a page where their hole allows, so that the disk tier need
  // not copy them.
  void align_for_direct_io() { aligning_ = true; }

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
  memory::ExtentId clear_hole(std::uint64_t size);
  bool evict_one(Exit exit);
  void evict(Slot victim, Exit exit);
  void reinstate(std::vector<Slot>& passed_over);

  Catalog& catalog_;
  memory::Allocator& allocator_;
  Compactor& compactor_;
  std::vector<Slot> passed_over_;  // Victims that were being read, during one make_room().
  bool aligning_ = false;
  std::uint64_t demotions_ = 0;
  std::uint64_t evictions_ = 0;
  std::uint64_t quota_evictions_ = 0;
  std::uint64_t evicted_bytes_ = 0;
};

}  // namespace tiffin::store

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
  Evictor(Catalog& catalog, memory::Allocator& allocator, const Readers& readers,
          Compactor& compactor)
      : catalog_(catalog), allocator_(allocator), readers_(readers), compactor_(compactor) {}

  // A hole of `size`, with `has_entries` true as well; or kNoExtent while too much is held.
  memory::ExtentId make_room(std::uint64_t size, const std::function<bool()>& has_entries);

  // False if `size` would not be free even with all evicted that is neither pinned nor leased.
  bool worth_evicting_for(std::uint64_t size);

  // Frees one object of an invalidated namespace, if there is one.
  bool reclaim_invalid();

  std::uint64_t evictions() const { return evictions_; }
  std::uint64_t evicted_bytes() const { return evicted_bytes_; }

 private:
  memory::ExtentId clear_hole(std::uint64_t size);
  bool evict_one();

  Catalog& catalog_;
  memory::Allocator& allocator_;
  const Readers& readers_;
  Compactor& compactor_;
  std::vector<Slot> passed_over_;  // Victims that were being read, during one make_room().
  std::uint64_t evictions_ = 0;
  std::uint64_t evicted_bytes_ = 0;
};

}  // namespace tiffin::store

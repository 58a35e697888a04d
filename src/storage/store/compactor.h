// Opens a gap in the arena by moving objects that are not being read or written. This lets a large
// value fit whenever enough bytes are free, without evicting out of the policy's order.
//
// It first searches for a window: a range without immovable objects that can yield enough bytes. It
// then grows the gap from the window's start, one object at a time. Every call does bounded work,
// and the store may change between calls. The gap is allocated, so that no other put takes it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "storage/store/catalog.h"
#include "storage/store/work_budget.h"

namespace tiffin::store {

class Compactor {
 public:
  Compactor(Catalog& catalog, shm::Writer& index, memory::Allocator& allocator, std::byte* arena)
      : catalog_(catalog), index_(index), allocator_(allocator), arena_(arena) {}

  // The search goes from `first` to the arena's end, and then over the whole arena. It changes
  // nothing. There must be no gap.
  void begin_search(memory::ExtentId first);
  Progress search(std::uint64_t size, WorkBudget& budget);

  // The next five apply once a search is done, and while no move is in progress.
  void absorb_holes();
  // The footprint of the object above the gap, or 0 if there is none or it cannot be moved.
  std::uint64_t next_bytes() const;
  // Starts to move that object into a hole, which grows the gap. Returns false if none fits.
  bool evacuate_next();
  // Starts to move that object to the gap's other side, which brings the gap nearer the next hole.
  void slide_next();
  // Whether the gap has yet to reach the end of the window that the search found.
  bool is_within_window() const;

  // Returns true once no move is in progress.
  bool continue_move(WorkBudget& budget);
  std::uint64_t gap_bytes() const { return gap_ != memory::kNoExtent ? allocator_[gap_].size : 0; }
  // Returns the hole that the gap becomes, or kNoExtent. No move may be in progress.
  memory::ExtentId release_gap();

  std::uint64_t moved_bytes() const { return moved_bytes_; }

 private:
  memory::ExtentId next() const {
    return gap_ != memory::kNoExtent ? allocator_[gap_].above : window_start_;
  }
  bool is_movable(const memory::Extent& extent) const;
  void add_to_gap(memory::ExtentId hole);
  void end_evacuation(Slot slot);

  Catalog& catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  ValueMove& move_ = catalog_.move();
  shm::Writer& index_;
  memory::Allocator& allocator_;
  std::byte* arena_;

  memory::ExtentId& window_start_ = allocator_.bookmarks()[0];
  memory::ExtentId& cursor_ = allocator_.bookmarks()[1];
  std::uint64_t window_end_ = 0;
  std::uint64_t window_yield_ = 0;  // What the extents from `window_start_` to `cursor_` can yield.
  bool has_wrapped_ = false;

  memory::ExtentId gap_ = memory::kNoExtent;
  memory::ExtentId destination_ = memory::kNoExtent;  // Of an evacuation in progress.
  bool has_met_reader_ = false;                       // A reader kept the next object in place.
  std::uint64_t moved_bytes_ = 0;
};

}  // namespace tiffin::store

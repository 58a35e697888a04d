#include "storage/store/compactor.h"

#include <utility>

namespace tiffin::store {

using memory::ExtentId;
using memory::kNoExtent;

void Compactor::begin_search(ExtentId first) {
  window_start_ = cursor_ = first;
  window_yield_ = 0;
  has_wrapped_ = first == allocator_.lowest();
  has_met_reader_ = false;
}

Progress Compactor::search(std::uint64_t size, WorkBudget& budget) {
  // An unevictable object yields its bytes only if a hole takes it, which is likely if it is small.
  constexpr std::uint64_t kSmallFraction = 16;
  for (; !budget.is_spent(); budget.spend()) {
    if (cursor_ == kNoExtent) {
      if (has_wrapped_) return Progress::kFailed;
      begin_search(allocator_.lowest());
    }
    const memory::Extent& extent = allocator_[cursor_];
    cursor_ = extent.above;
    if (!extent.is_hole && !is_movable(extent)) {
      window_start_ = cursor_;
      window_yield_ = 0;
    } else if (extent.is_hole || extent.size <= size / kSmallFraction ||
               !objects_[extent.owner].counted_as_unevictable) {
      window_yield_ += extent.size;
      window_end_ = extent.range().end;
      if (window_yield_ >= size) return Progress::kDone;
    }
  }
  return Progress::kPending;
}

void Compactor::absorb_holes() {
  const auto is_hole = [&](ExtentId id) { return id != kNoExtent && allocator_[id].is_hole; };
  if (is_hole(next()) || (gap_ != kNoExtent && is_hole(allocator_[gap_].below))) add_to_gap(next());
}

std::uint64_t Compactor::next_bytes() const {
  const bool can_move = next() != kNoExtent && !has_met_reader_ && is_movable(allocator_[next()]);
  return can_move ? allocator_[next()].size : 0;
}

bool Compactor::evacuate_next() {
  const memory::Extent source = allocator_[next()];
  // A hole on the same NUMA node is tried first.
  ExtentId hole = allocator_.find_hole_in(allocator_.segment_at(source.offset), source.size);
  if (hole == kNoExtent) hole = allocator_.find_hole(source.size);
  if (hole == kNoExtent) return false;
  // Use the far end of the hole, or the growing gap could reach the object repeatedly.
  const memory::Range range = allocator_[hole].range();
  const std::uint64_t far_end = range.begin > source.offset ? range.end - source.size : range.begin;
  destination_ = allocator_.allocate_at(hole, far_end, source.size);
  move_ = {.slot = source.owner,
           .to = arena_ + far_end,
           .from = arena_ + source.offset,
           .left = objects_.size_of(source.owner)};
  return true;
}

void Compactor::slide_next() {
  const ExtentId extent = next();
  if (gap_ == kNoExtent) {
    window_start_ = allocator_[extent].above;
    return;
  }
  const Slot slot = allocator_[extent].owner;
  const shm::Writer::Transaction change(index_);
  index_.lock(slot);
  has_met_reader_ = catalog_.is_referenced(slot);
  if (has_met_reader_) return;
  index_.table().entry(slot).offset.set(shm::kMoving);
  move_ = {.slot = slot,
           .is_slide = true,
           .to = arena_ + allocator_[gap_].offset,
           .from = arena_ + allocator_[extent].offset,
           .left = objects_.size_of(slot)};
  // The new gap has bytes that are still to be copied, so it is allocated again at once.
  release_gap();
  add_to_gap(allocator_.slide_down(extent));
}

bool Compactor::is_within_window() const {
  return next() != kNoExtent && allocator_[next()].offset < window_end_;
}

bool Compactor::continue_move(WorkBudget& budget) {
  constexpr std::uint64_t kBytesAtOnce = 64 * kKiB;
  if (move_.slot == kNoSlot) return true;
  while (move_.left > 0) {
    if (budget.is_spent()) return false;
    const std::uint64_t bytes = move_.advance(kBytesAtOnce);
    moved_bytes_ += bytes;
    budget.spend(divide_up(bytes, WorkBudget::kBytesPerStep));
  }
  const ValueMove ended = std::exchange(move_, {});
  if (ended.is_slide) {
    catalog_.set_extent(ended.slot, objects_[ended.slot].extent);
  } else {
    end_evacuation(ended.slot);
  }
  // An object that was removed during its move has been kept until now.
  if (!objects_.is_stored(ended.slot)) catalog_.collect_retired();
  return true;
}

ExtentId Compactor::release_gap() {
  return gap_ != kNoExtent ? allocator_.release(std::exchange(gap_, kNoExtent)) : kNoExtent;
}

bool Compactor::is_movable(const memory::Extent& extent) const {
  return objects_.is_stored(extent.owner) && !catalog_.is_referenced(extent.owner);
}

// If there is a gap, it takes in the holes on both its sides, and `hole` is not used.
void Compactor::add_to_gap(ExtentId hole) {
  gap_ = gap_ != kNoExtent ? allocator_.release(gap_) : hole;
  allocator_.allocate(gap_, allocator_[gap_].size);
}

// Readers could use the source during the copy. If one still does, the copy is dropped.
void Compactor::end_evacuation(Slot slot) {
  const ExtentId destination = std::exchange(destination_, kNoExtent);
  const shm::Writer::Transaction change(index_);
  index_.lock(slot);
  has_met_reader_ = catalog_.is_referenced(slot);
  if (has_met_reader_) {
    allocator_.release(destination);
    return;
  }
  const ExtentId source = objects_[slot].extent;
  catalog_.set_extent(slot, destination);
  add_to_gap(allocator_.release(source));
}

}  // namespace tiffin::store

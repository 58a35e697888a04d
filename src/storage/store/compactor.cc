#include "storage/store/compactor.h"

#include <cstring>

namespace tiffin::store {

using memory::ExtentId;
using memory::kNoExtent;

ExtentId Compactor::grow_hole(std::uint64_t size) {
  ExtentId hole = allocator_.large_hole();
  while (hole != kNoExtent && allocator_[hole].size < size) {
    if (!evacuate(allocator_[hole].above, hole) && !evacuate(allocator_[hole].below, hole)) {
      return kNoExtent;
    }
  }
  return hole;
}

Compactor::SweepResult Compactor::sweep(std::uint64_t size) {
  SweepResult result;
  std::uint64_t usable_from = 0;  // The end of the last extent that eviction could not free.
  for (ExtentId at = allocator_.lowest(); at != kNoExtent; at = allocator_[at].above) {
    if (allocator_[at].is_hole) {
      while (allocator_[at].size < size && slide(allocator_[at].above, at)) {
      }
      if (allocator_[at].size >= size) return {at};
    } else if (const Slot slot = allocator_[at].owner;
               !objects_.is_stored(slot) || catalog_.is_referenced(slot)) {
      usable_from = allocator_[at].offset + allocator_[at].size;
    }
    if (allocator_[at].offset + allocator_[at].size - usable_from >= size) {
      result.eviction_could_help = true;
    }
  }
  return result;
}

bool Compactor::evacuate(ExtentId extent, ExtentId& hole) {
  if (extent == kNoExtent) return false;
  const Slot slot = allocator_[extent].owner;
  const std::uint64_t size = allocator_[extent].size;
  // A hole on the same NUMA node is tried first.
  ExtentId destination =
      allocator_.find_hole_in(allocator_.segment_at(allocator_[extent].offset), size, hole);
  if (destination == kNoExtent) destination = allocator_.find_hole(size, hole);
  const shm::Writer::Transaction change(index_);
  if (destination == kNoExtent || !lock_for_move(slot)) return false;
  // Use the far end of the destination, or the growing hole could reach the object repeatedly.
  const memory::Range range = allocator_[destination].range();
  const std::uint64_t far_end =
      range.begin > allocator_[hole].offset ? range.end - size : range.begin;
  move_bytes(slot, allocator_.allocate_at(destination, far_end, size));
  hole = allocator_.release(extent);
  return true;
}

bool Compactor::slide(ExtentId extent, ExtentId& hole) {
  if (extent == kNoExtent) return false;
  const Slot slot = allocator_[extent].owner;
  const shm::Writer::Transaction change(index_);
  if (!lock_for_move(slot)) return false;
  hole = allocator_.slide_down(extent);
  move_bytes(slot, extent);
  return true;
}

bool Compactor::lock_for_move(Slot slot) {
  if (!objects_.is_stored(slot)) return false;
  index_.lock(slot);
  return !catalog_.is_referenced(slot);
}

void Compactor::move_bytes(Slot slot, ExtentId to) {
  const shm::Entry& entry = index_.table().entry(slot);
  std::memmove(arena_ + allocator_[to].offset, arena_ + entry.offset.get(), entry.size());
  moved_bytes_ += entry.size();
  catalog_.set_extent(slot, to);
}

}  // namespace tiffin::store

#include "storage/eviction/slot_heap.h"

namespace tiffin::eviction {

std::vector<Slot> SlotHeap::members() const {
  std::vector<Slot> members(size_);
  for (std::uint32_t position = 0; position < size_; ++position)
    members[position] = heap_[position + 1];
  return members;
}

void SlotHeap::set_priority(Slot slot, std::uint64_t priority) {
  priorities_.extend_to(slot) = priority;
  if (contains(slot)) sift(slot, positions_[slot]);
}

void SlotHeap::insert(Slot slot) {
  if (positions_.extend_to(slot) != 0) return;
  heap_.extend_to(++size_);
  sift(slot, size_);
}

void SlotHeap::erase(Slot slot) {
  suspend(slot);
  priorities_.erase(slot);
}

void SlotHeap::suspend(Slot slot) {
  if (!contains(slot)) return;
  const Slot last = heap_[size_];
  heap_.erase(size_--);
  if (last != slot) sift(last, positions_[slot]);
  positions_.erase(slot);
}

void SlotHeap::sift(Slot slot, std::uint32_t position) {
  const std::uint64_t own = priorities_[slot];
  for (; position > 1 && own < priorities_[heap_[position / 2]]; position /= 2) {
    place(heap_[position / 2], position);
  }
  while (position <= size_ / 2) {
    std::uint32_t child = position * 2;
    if (child < size_ && priorities_[heap_[child + 1]] < priorities_[heap_[child]]) ++child;
    if (own <= priorities_[heap_[child]]) break;
    place(heap_[child], position);
    position = child;
  }
  place(slot, position);
}

void SlotHeap::place(Slot slot, std::uint32_t position) {
  heap_[position] = slot;
  positions_[slot] = position;
}

}  // namespace tiffin::eviction

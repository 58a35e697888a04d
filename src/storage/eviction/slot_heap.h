// A binary min-heap of slots in which any slot can be erased or given a new priority.
#pragma once

#include <cstdint>
#include <vector>

#include "protocol/shm/layout.h"
#include "util/chunked_array.h"

namespace tiffin::eviction {

using shm::kNoSlot;
using shm::Slot;

class SlotHeap {
 public:
  Slot top() const { return size_ > 0 ? heap_[1] : kNoSlot; }
  std::uint32_t size() const { return size_; }
  bool contains(Slot slot) const { return positions_.covers(slot) && positions_[slot] != 0; }
  std::vector<Slot> members() const;

  std::uint64_t priority(Slot slot) const { return priorities_[slot]; }
  void set_priority(Slot slot, std::uint64_t priority);
  // All three are idempotent. A slot must have a priority before insert().
  void insert(Slot slot);
  void erase(Slot slot);
  // Like erase(), but the slot keeps its priority.
  void suspend(Slot slot);

 private:
  void sift(Slot slot, std::uint32_t position);
  void place(Slot slot, std::uint32_t position);

  ChunkedArray<std::uint64_t> priorities_;
  ChunkedArray<std::uint32_t> positions_;  // 1-based. 0 means that the slot is not in the heap.
  ChunkedArray<Slot> heap_;
  std::uint32_t size_ = 0;
};

}  // namespace tiffin::eviction

// A set of slots, each with an expiry time, that yields the one which expires first.
#pragma once

#include "storage/eviction/slot_heap.h"
#include "storage/store/object.h"

namespace tiffin::store {

class ExpiryQueue {
 public:
  void set(Slot slot, Time expiry) {
    heap_.set_priority(slot, static_cast<std::uint64_t>(expiry.time_since_epoch().count()));
    heap_.insert(slot);
  }
  void erase(Slot slot) { heap_.erase(slot); }

  bool contains(Slot slot) const { return heap_.contains(slot); }
  std::size_t size() const { return heap_.size(); }
  // Returns Time() for a slot that is not in the queue.
  Time expiry_of(Slot slot) const {
    return contains(slot) ? Time(Clock::duration(heap_.priority(slot))) : Time();
  }
  Time next_expiry() const { return heap_.top() != kNoSlot ? expiry_of(heap_.top()) : Time::max(); }
  Slot first_expired(Time now) const { return next_expiry() <= now ? heap_.top() : kNoSlot; }

 private:
  eviction::SlotHeap heap_;
};

}  // namespace tiffin::store

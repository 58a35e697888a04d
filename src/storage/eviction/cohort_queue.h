// A priority queue of the evictable objects, ordered by their cohort's score and then by last use.
// Each cohort is an LRU list and a heap orders the lists. The number of cohorts is bounded, so the
// cost of a call does not grow with the number of objects.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "storage/eviction/cohort.h"
#include "storage/eviction/slot_heap.h"

namespace tiffin::eviction {

class CohortQueue {
 public:
  // An extra class for the objects with Evictability::kLast.
  static constexpr ReuseClass kEvictLastClass = kReuseClasses;
  // The lowest score is evicted first. `age` is at most kHorizon.
  using Score = std::function<std::uint16_t(ReuseClass reuse_class, std::uint32_t age)>;

  explicit CohortQueue(Score score) : score_(std::move(score)) {}

  Slot front() const { return order_.top() != kNoSlot ? lists_[order_.top()].first : kNoSlot; }
  // Makes the slot the most recently used one. It must not be in the queue.
  void record_use(Slot slot) { links_.extend_to(slot).last_use = ++uses_; }
  void insert(Slot slot, Cohort cohort);
  void erase(Slot slot, Cohort cohort);
  // Drops the slot's last use. It must not be in the queue.
  void forget(Slot slot) { links_.erase(slot); }
  // Advances the time and recomputes the score of every cohort.
  void begin_epoch(Epoch now);
  void rescore_current_epoch();

 private:
  using ListId = std::uint32_t;
  struct Links {
    Slot previous;
    Slot next;
    std::uint64_t last_use;
  };
  struct List {
    Slot first = kNoSlot;
    Slot last = kNoSlot;
  };
  // Each class has a list for each epoch, and one more for all objects older than the horizon.
  static constexpr std::uint32_t kListsPerClass = kHorizon + 1;

  ListId list_of(Cohort cohort) const;
  Slot find_predecessor(const List& list, std::uint64_t last_use) const;
  void join(List& list, Slot before, Slot after);
  void update_priority(ListId id);

  Score score_;
  ChunkedArray<Links> links_;
  std::array<List, 1 + ((kReuseClasses + 1) * kListsPerClass)> lists_{};
  SlotHeap order_;  // Holds the ids of the non-empty lists.
  Epoch now_ = 0;
  std::uint64_t uses_ = 0;
  std::uint64_t use_base_ = 0;  // Earlier uses tie, so that the rest fit in kUseBits.
};

}  // namespace tiffin::eviction

// The objects that may be evicted, in order: by their cohort's score, then by their last use.
// There are only so many cohorts, so no call takes longer with more objects.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "storage/eviction/cohort.h"
#include "storage/eviction/slot_heap.h"

namespace tiffin::eviction {

class CohortQueue {
 public:
  // A kind of its own for those that are evicted last.
  static constexpr Kind kLastKind = kKinds;
  // The lowest goes first. Ages stop at kHorizon.
  using Score = std::function<std::uint16_t(Kind kind, std::uint32_t age)>;

  explicit CohortQueue(Score score) : score_(std::move(score)) {}

  Slot front() const { return order_.top() != kNoSlot ? lists_[order_.top()].first : kNoSlot; }
  // Only for a slot that is not in the queue.
  void note_use(Slot slot) { links_.extend_to(slot).last_use = ++uses_; }
  void insert(Slot slot, Cohort cohort);
  void erase(Slot slot, Cohort cohort);
  // Asks for every score again.
  void begin_epoch(Epoch now);
  void rescore_youngest();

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
  // Each kind has a list for each epoch, and one more for all beyond the horizon.
  static constexpr std::uint32_t kListsPerKind = kHorizon + 1;

  ListId list_of(Cohort cohort) const;
  Slot place_for(const List& list, std::uint64_t last_use) const;
  void join(List& list, Slot before, Slot after);
  void reorder(ListId id);

  Score score_;
  ChunkedArray<Links> links_;
  std::array<List, 1 + ((kKinds + 1) * kListsPerKind)> lists_{};
  SlotHeap order_;  // Of the lists that are not empty.
  Epoch now_ = 0;
  std::uint64_t uses_ = 0;
  std::uint64_t oldest_told_apart_ = 0;
};

}  // namespace tiffin::eviction

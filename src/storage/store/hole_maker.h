// Makes a hole for a value that a few evictions do not make room for. It evicts in the policy's
// order until enough bytes are free, and has the Compactor join them.
//
// This can take long, so it is a task that advances in slices, each time that the value's size is
// asked for. There is one task at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "storage/store/compactor.h"
#include "storage/store/placement.h"

namespace tiffin::store {

struct Space {
  memory::ExtentId hole = memory::kNoExtent;
  bool is_pending = false;  // There is no hole yet. Ask for the same size again in the next turn.
};

class HoleMaker {
 public:
  // Evicts one object whose evictability is at most `up_to`. Fails if there is none.
  using Evict = std::function<Progress(Evictability up_to, WorkBudget& budget)>;

  HoleMaker(const memory::Allocator& allocator, const Placement& placement, Compactor& compactor,
            Evict evict)
      : allocator_(allocator),
        placement_(placement),
        compactor_(compactor),
        evict_(std::move(evict)) {}

  // Evicting somewhat more than a value's size usually leaves a hole that fits, or holes into which
  // to move the objects in its way. This is the excess.
  std::uint64_t slack_for(std::uint64_t size) const;
  // A small value may evict before it is known to fit, because a failure then loses little.
  bool is_small(std::uint64_t size) const { return slack_for(size) == size; }

  bool is_busy() const { return task_.has_value(); }
  bool is_making(std::uint64_t size) const { return task_ && task_->size == size; }
  // Includes the gap.
  std::uint64_t free_bytes() const { return allocator_.free_bytes() + compactor_.gap_bytes(); }
  // The free bytes that the task is evicting towards, or 0.
  std::uint64_t wanted_bytes() const;

  // Starts or continues the task. It must not be busy with another size.
  Space advance(std::uint64_t size, NumaNodeId preferred, WorkBudget& budget);
  // Ends the task, if any. Returns false if a move must first be completed.
  bool abandon(WorkBudget& budget);
  // Call it in each turn. It abandons a task whose size is no longer asked for.
  void maintain(WorkBudget& budget);

 private:
  enum class Phase : std::uint8_t {
    kCheck,  // Searches for any window, so that a value that cannot fit evicts nothing.
    kEvict,
    kSearch,
    kClear,
  };
  struct Task {
    std::uint64_t size = 0;
    std::uint64_t slack = 0;
    Phase phase = Phase::kEvict;
    std::uint64_t slid_bytes = 0;
    unsigned interruptions = 0;
    unsigned idle_turns = 0;
    bool is_exhausted = false;     // Nothing more is evictable.
    bool is_last_attempt = false;  // It starts at the arena's start, and so misses no hole.
  };

  // These three return false if the task has failed.
  bool step(Task& task, WorkBudget& budget);
  bool clear_next(Task& task, WorkBudget& budget);
  bool start_again(Task& task);
  // Returns false if enough is free, or nothing more is evictable.
  bool evict_for(Task& task, WorkBudget& budget);

  const memory::Allocator& allocator_;
  const Placement& placement_;
  Compactor& compactor_;
  Evict evict_;
  std::optional<Task> task_;
};

}  // namespace tiffin::store

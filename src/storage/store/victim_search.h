// Finds an eviction policy's first victim that no reader holds, in bounded steps.
#pragma once

#include <bit>
#include <vector>

#include "protocol/shm/layout.h"
#include "storage/store/work_budget.h"

namespace tiffin::store {

// The caller counts each skipped victim as used, which sends it to the end of the policy's order.
// So the next step continues the search, and one that meets a victim again has seen them all.
class VictimSearch {
 public:
  struct Step {
    Progress progress = Progress::kPending;
    shm::Slot victim = shm::kNoSlot;  // For kDone.
    std::vector<shm::Slot> skipped;
  };

  // `next` returns the policy's victim, or kNoSlot. `skip` returns whether that one is held, and
  // then marks it as unevictable. The caller undoes the marks.
  template <class Next, class Skip>
  Step advance(const Next& next, const Skip& skip) {
    Step step;
    while (step.progress == Progress::kPending && step.skipped.size() < WorkBudget::kSliceSteps) {
      const shm::Slot slot = next();
      if (slot == shm::kNoSlot) {
        step.progress = Progress::kFailed;
      } else if (!skip(slot)) {
        step.progress = Progress::kDone;
        step.victim = slot;
      } else {
        step.skipped.push_back(slot);
        if (slot == remembered_) step.progress = Progress::kFailed;
        // Brent's cycle detection, which also copes if the remembered victim is removed.
        if (std::has_single_bit(++skipped_count_)) remembered_ = slot;
      }
    }
    if (step.progress != Progress::kPending) *this = {};
    return step;
  }

 private:
  std::uint64_t skipped_count_ = 0;
  shm::Slot remembered_ = shm::kNoSlot;
};

}  // namespace tiffin::store

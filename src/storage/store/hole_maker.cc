#include "storage/store/hole_maker.h"

#include <algorithm>

namespace tiffin::store {

using memory::ExtentId;
using memory::kNoExtent;

std::uint64_t HoleMaker::slack_for(std::uint64_t size) const {
  constexpr std::uint64_t kCapacityPerSlack = 64;
  return std::min(size, footprint(allocator_.capacity() / kCapacityPerSlack));
}

std::uint64_t HoleMaker::wanted_bytes() const {
  return task_ && task_->phase != Phase::kCheck ? task_->size + task_->slack : 0;
}

Space HoleMaker::advance(std::uint64_t size, NumaNodeId preferred, WorkBudget& budget) {
  if (!task_) {
    task_ = {size, slack_for(size), is_small(size) ? Phase::kEvict : Phase::kCheck};
    compactor_.begin_search(allocator_.lowest());
  }
  Task& task = *task_;
  task.idle_turns = 0;
  while (compactor_.continue_move(budget)) {
    // Afterwards no hole adjoins the gap, so releasing the gap leaves `hole` as it is.
    if (task.phase == Phase::kClear) compactor_.absorb_holes();
    const ExtentId hole = compactor_.gap_bytes() >= size ? compactor_.release_gap()
                                                         : placement_.find_hole(size, preferred);
    if (hole == kNoExtent && budget.is_spent()) break;
    if (hole != kNoExtent || !step(task, budget)) {
      abandon(budget);
      return {hole};
    }
  }
  return {.is_pending = true};
}

bool HoleMaker::abandon(WorkBudget& budget) {
  if (!compactor_.continue_move(budget)) return false;
  compactor_.release_gap();
  task_.reset();
  return true;
}

void HoleMaker::maintain(WorkBudget& budget) {
  constexpr unsigned kMaxIdleTurns = 256;
  if (task_ && ++task_->idle_turns > kMaxIdleTurns) abandon(budget);
}

bool HoleMaker::step(Task& task, WorkBudget& budget) {
  if (task.phase == Phase::kClear) return clear_next(task, budget);
  if (task.phase == Phase::kEvict) {
    if (evict_for(task, budget)) return true;
    compactor_.begin_search(task.is_last_attempt ? allocator_.lowest() : allocator_.large_hole());
    task.phase = Phase::kSearch;
    return free_bytes() >= task.size;
  }
  const Progress found = compactor_.search(task.size, budget);
  if (found == Progress::kDone)
    task.phase = task.phase == Phase::kCheck ? Phase::kEvict : Phase::kClear;
  return found != Progress::kFailed;
}

bool HoleMaker::clear_next(Task& task, WorkBudget& budget) {
  if (evict_for(task, budget)) return true;
  budget.spend();
  const std::uint64_t bytes = compactor_.next_bytes();
  if (bytes == 0) return start_again(task);
  if (compactor_.evacuate_next()) return true;
  // In a nearly full arena, a slide moves many bytes for each that it gains. So the more there is
  // to slide, the more is evicted first. That often leaves a hole which makes the slide needless.
  constexpr std::uint64_t kCapacityPerExtra = 8;
  const std::uint64_t extra =
      std::min(2 * (task.slid_bytes + bytes), allocator_.capacity() / kCapacityPerExtra);
  if (free_bytes() < wanted_bytes() + extra &&
      evict_(Evictability::kNormal, budget) != Progress::kFailed)
    return true;
  task.slid_bytes += bytes;
  compactor_.slide_next();
  return true;
}

// The gap has met the arena's end or an object that cannot be moved.
bool HoleMaker::start_again(Task& task) {
  constexpr unsigned kMaxInterruptions = 8;
  const bool was_interrupted = compactor_.is_within_window();
  compactor_.release_gap();
  task.phase = Phase::kEvict;
  // A reader or a writer has come since the search, which more eviction would not change.
  if (was_interrupted) return ++task.interruptions <= kMaxInterruptions;
  if (task.is_last_attempt) return false;
  task.is_last_attempt = task.is_exhausted;
  task.slack = std::min(2 * task.slack, allocator_.capacity());
  return true;
}

bool HoleMaker::evict_for(Task& task, WorkBudget& budget) {
  if (task.is_exhausted || free_bytes() >= wanted_bytes()) return false;
  task.is_exhausted = evict_(Evictability::kLast, budget) == Progress::kFailed;
  return !task.is_exhausted;
}

}  // namespace tiffin::store

// Limits the work that is done in one turn of the event loop, so that other clients wait little.
#pragma once

#include <cstdint>

#include "util/clock.h"

namespace tiffin::store {

enum class Progress : std::uint8_t {
  kDone,
  kPending,  // Call again with a new budget.
  kFailed,
};

// A step is the work of reserving, evicting or visiting one object, or of moving kBytesPerStep.
class WorkBudget {
 public:
  static constexpr std::uint64_t kSliceSteps = 256;
  static constexpr std::uint64_t kBytesPerStep = 1024;

  static constexpr std::chrono::microseconds kSliceTime{30};

  WorkBudget() = default;
  explicit WorkBudget(std::uint64_t steps) : limit_(steps) {}
  static WorkBudget unlimited() { return WorkBudget(UINT64_MAX); }
  // A step takes ten times as long when it misses the CPU's cache, so this one is also spent after
  // kSliceTime.
  static WorkBudget timed() {
    WorkBudget budget(2 * kSliceSteps);
    budget.until_ = Clock::now() + kSliceTime;
    budget.next_check_ = kStepsPerCheck;
    return budget;
  }

  bool is_unlimited() const { return limit_ == UINT64_MAX; }
  bool is_spent() const { return spent_ >= limit_; }
  std::uint64_t spent() const { return spent_; }
  void spend(std::uint64_t steps = 1) {
    spent_ += steps;
    if (spent_ < next_check_) return;
    next_check_ = spent_ + kStepsPerCheck;
    if (Clock::now() >= until_) limit_ = 0;
  }

 private:
  static constexpr std::uint64_t kStepsPerCheck = 16;

  std::uint64_t limit_ = kSliceSteps;
  std::uint64_t spent_ = 0;
  std::uint64_t next_check_ = UINT64_MAX;
  Time until_;
};

}  // namespace tiffin::store

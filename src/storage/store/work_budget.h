// Limits the work that is done in one turn of the event loop, so that other clients wait little.
// Work is counted and not timed, so tests and simulations see the same slices as a real node.
#pragma once

#include <cstdint>

namespace tiffin::store {

enum class Progress : std::uint8_t {
  kDone,
  kPending,  // Call again with a new budget.
  kFailed,
};

// A step is the work of reserving, evicting or visiting one object, or of moving kBytesPerStep.
class WorkBudget {
 public:
  static constexpr std::uint64_t kSliceSteps = 256;  // About 50 µs.
  static constexpr std::uint64_t kBytesPerStep = 1024;

  WorkBudget() = default;
  explicit WorkBudget(std::uint64_t steps) : limit_(steps) {}
  static WorkBudget unlimited() { return WorkBudget(UINT64_MAX); }

  bool is_unlimited() const { return limit_ == UINT64_MAX; }
  bool is_spent() const { return spent_ >= limit_; }
  std::uint64_t spent() const { return spent_; }
  void spend(std::uint64_t steps = 1) { spent_ += steps; }

 private:
  std::uint64_t limit_ = kSliceSteps;
  std::uint64_t spent_ = 0;
};

}  // namespace tiffin::store

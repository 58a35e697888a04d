// CopyStream runs a sequence of plans on several threads while the caller is still making them. The
// helpers stay from the first plan to the last, so small plans cost no wake-up each.
#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "util/blocking.h"
#include "util/kernels/copy.h"

namespace tiffin::kernels {

class CopyStream {
 public:
  // Calls `produce` on this thread. `threads` is as for CopyPlan::run(), and `bytes` is about the
  // total of the plans. Slices that have not begun when `produce` returns are dropped, and nothing
  // is written after this returns.
  static void run(unsigned threads, std::uint64_t bytes,
                  const std::function<void(CopyStream&)>& produce);

  // The plan must have no rotations, and must not change until it is finished or run() returns.
  void append(const CopyPlan& plan);
  // Copies one slice, unless only one is left for each helper. Returns whether it did.
  bool copy_spare_slice();
  // The number of plans, from the first on, that are finished and visible to other cores.
  std::size_t finished_plans();
  // Returns true if all plans are finished. Otherwise it copies one slice, or waits for the
  // helpers.
  bool finish();

 private:
  struct Entry {
    const CopyPlan* plan;
    std::size_t begun = 0;
    std::size_t finished = 0;
  };
  using Lock = std::unique_lock<std::mutex>;

  CopyStream(unsigned helpers, bool is_non_temporal)
      : helpers_(helpers), is_non_temporal_(is_non_temporal) {}
  void help();
  void copy_next_slice(Lock& lock);

  const unsigned helpers_;
  const bool is_non_temporal_;
  std::mutex mutex_;  // Guards all below.
  ConditionVariable appended_;
  ConditionVariable slice_finished_;
  std::deque<Entry> entries_;  // From the oldest plan that is not finished.
  std::size_t waiting_slices_ = 0;
  std::size_t finished_plans_ = 0;
  bool is_closed_ = false;
};

}  // namespace tiffin::kernels

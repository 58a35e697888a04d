#pragma once

#include <algorithm>
#include <chrono>

#include "tiffin/types.h"

namespace tiffin {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

// The most time that moving so much payload is not charged for.
inline Clock::duration allowance_for(std::uint64_t bytes) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(
      static_cast<double>(bytes) / static_cast<double>(kSlowestCopyBytesPerSecond)));
}

// A timeout for poll or epoll_wait that does not end before `until`. At most an hour.
inline int poll_timeout(Time until) {
  const Time now = Clock::now();
  if (until <= now) return 0;
  const Clock::duration left = std::min<Clock::duration>(until - now, std::chrono::hours(1));
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count());
}

}  // namespace tiffin

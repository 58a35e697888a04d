// The clock that all deadlines use, and conversions for them.
#pragma once

#include <algorithm>
#include <chrono>

#include "tiffin/types.h"
#include "util/env.h"

namespace tiffin {

using Time = std::chrono::steady_clock::time_point;

// The monotonic clock of the calling thread's Env.
struct Clock {
  using duration = Time::duration;  // NOLINT(readability-identifier-naming): as in std::chrono.
  static Time now() {
    Env* const env = Env::substitute();
    return env != nullptr ? env->now() : std::chrono::steady_clock::now();
  }
};

inline std::chrono::system_clock::time_point wall_time() {
  Env* const env = Env::substitute();
  return env != nullptr ? env->wall_time() : std::chrono::system_clock::now();
}

// The longest time that a transfer of `bytes` may take without counting against a deadline.
inline Clock::duration transfer_allowance(std::uint64_t bytes) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(
      static_cast<double>(bytes) / static_cast<double>(kSlowestCopyBytesPerSecond)));
}

// Returns a timeout for poll or epoll_wait that does not end before `until`, capped at an hour.
inline int poll_timeout(Time until) {
  const Time now = Clock::now();
  if (until <= now) return 0;
  const Clock::duration left = std::min<Clock::duration>(until - now, std::chrono::hours(1));
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count());
}

}  // namespace tiffin

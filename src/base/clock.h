#pragma once

#include <algorithm>
#include <chrono>

namespace tiffin {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

// A timeout for poll or epoll_wait that does not end before `until`. At most an hour.
inline int poll_timeout(Time until) {
  const Time now = Clock::now();
  if (until <= now) return 0;
  const Clock::duration left = std::min<Clock::duration>(until - now, std::chrono::hours(1));
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count());
}

}  // namespace tiffin

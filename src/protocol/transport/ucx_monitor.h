// Counts a node's links that use UCX, and those that were meant to and use TCP. For any thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "tiffin/result.h"
#include "util/log.h"

namespace tiffin::net {

class UcxMonitor {
 public:
  // An error is a fallback to TCP. It is logged, unless another was in the last 10 seconds.
  void count(std::string_view peer, const Status& uses_ucx);

  std::uint64_t links() const { return links_; }
  std::uint64_t fallbacks() const { return fallbacks_; }

 private:
  std::atomic<std::uint64_t> links_ = 0;
  std::atomic<std::uint64_t> fallbacks_ = 0;
  LogThrottle log_throttle_;
};

}  // namespace tiffin::net

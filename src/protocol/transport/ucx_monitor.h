// Counts a node's connections that use UCX, and those that fell back to TCP. It is thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

#include "tiffin/result.h"
#include "util/log.h"

namespace tiffin::transport {

class UcxMonitor {
 public:
  // An error counts as a fallback to TCP, and is logged at most once in 10 seconds.
  void count(std::string_view peer, const Status& uses_ucx);

  std::uint64_t connections() const { return connections_; }
  std::uint64_t fallbacks() const { return fallbacks_; }

 private:
  std::atomic<std::uint64_t> connections_ = 0;
  std::atomic<std::uint64_t> fallbacks_ = 0;
  LogThrottle log_throttle_;
};

}  // namespace tiffin::transport

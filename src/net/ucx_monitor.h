// Counts a node's links that use UCX, and those that were meant to and use TCP. For any thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string_view>

#include "base/clock.h"

namespace tiffin::net {

class UcxMonitor {
 public:
  using Log = std::function<void(std::string_view)>;

  explicit UcxMonitor(Log log = nullptr) : log_(std::move(log)) {}

  void count_link() { ++links_; }
  // Also logs it, unless another was logged in the last 10 seconds.
  void count_fallback(std::string_view peer, std::string_view reason);

  std::uint64_t links() const { return links_; }
  std::uint64_t fallbacks() const { return fallbacks_; }

 private:
  Log log_;
  std::atomic<std::uint64_t> links_ = 0;
  std::atomic<std::uint64_t> fallbacks_ = 0;
  std::mutex mutex_;  // Guards next_line_.
  Time next_line_;
};

}  // namespace tiffin::net

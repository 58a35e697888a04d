// The process's log. Any thread may write a message, and each registered sink receives it.
//
// The library prints nothing by itself: `tiffin serve` registers a sink that prints, and the Python
// package one that forwards to `logging`. A forked child starts with no sinks.
#pragma once

#include <fmt/core.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

#include "util/clock.h"
#include "util/fork.h"

namespace tiffin {

enum class LogLevel : std::uint8_t { kDebug, kInfo, kWarning, kError };

// Receives the messages at `min_level` and above for as long as it exists.
class LogSink {
 public:
  // Calls never overlap. The caller may hold the store's lock, so a handler must not call Tiffin.
  using Handler = std::function<void(LogLevel level, std::string_view message)>;

  LogSink(LogLevel min_level, Handler handler);
  LogSink(const LogSink&) = delete;
  LogSink& operator=(const LogSink&) = delete;
  ~LogSink();

 private:
  friend void write_log(LogLevel level, std::string_view message);

  const LogLevel min_level_;
  const Handler handler_;
  const ProcessStamp stamp_;
};

// Limits a recurring message to one in each interval. Thread-safe.
class LogThrottle {
 public:
  explicit LogThrottle(Clock::duration interval = std::chrono::seconds(10)) : interval_(interval) {}

  bool allow(Time now = Clock::now()) {
    Time next = next_;
    return now >= next && next_.compare_exchange_strong(next, now + interval_);
  }

 private:
  const Clock::duration interval_;
  std::atomic<Time> next_ = Time::min();
};

// `message` is one line. Pass users' text through printable() first.
void write_log(LogLevel level, std::string_view message);

template <class... Args>
void log_info(fmt::format_string<Args...> format, Args&&... args) {
  write_log(LogLevel::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void log_warning(fmt::format_string<Args...> format, Args&&... args) {
  write_log(LogLevel::kWarning, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void log_error(fmt::format_string<Args...> format, Args&&... args) {
  write_log(LogLevel::kError, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace tiffin

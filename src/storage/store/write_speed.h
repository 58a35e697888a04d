// Detects that the drives write more slowly than a minimum, or not at all.
#pragma once

#include <algorithm>
#include <cstdint>

#include "util/clock.h"
#include "util/sizes.h"

namespace tiffin::store {

class WriteSpeed {
 public:
  // With a minimum of 0, the drives never count as slow.
  void set_minimum(std::uint64_t bytes_per_second) { minimum_ = bytes_per_second; }
  bool is_slow() const { return is_slow_; }

  void on_started(std::uint64_t bytes) { last_started_bytes_ = bytes; }
  void on_written(std::uint64_t bytes) { written_bytes_ += std::max(bytes, kMinBytesPerObject); }

  // The speed is measured only while the drives have a long backlog, over periods in which they
  // should write one second's worth. Returns when to call again.
  Time update(Time now, bool has_long_backlog) {
    if (!has_long_backlog || minimum_ == 0) {
      period_start_ = Time::max();
      is_slow_ = false;
      return Time::max();
    }
    if (period_start_ == Time::max()) begin_period(now);
    const bool is_late = now >= period_end();
    if (written_bytes_ >= minimum_) {
      is_slow_ = is_late;
      begin_period(now);
    }
    is_slow_ = is_slow_ || is_late;
    return is_slow_ ? Time::max() : period_end();
  }

 private:
  // The number of small values per second is limited by the CPU, which is no fault of the drive.
  static constexpr std::uint64_t kMinBytesPerObject = 16 * kKiB;

  void begin_period(Time now) {
    period_start_ = now;
    written_bytes_ = 0;
  }
  // A large value shows no progress until all of it is written, so it lengthens the period.
  Time period_end() const {
    constexpr double kMaxSeconds = 3600;
    const std::uint64_t bytes = std::max({minimum_, written_bytes_, last_started_bytes_});
    const double seconds = static_cast<double>(bytes) / static_cast<double>(minimum_);
    return period_start_ + std::chrono::duration_cast<Clock::duration>(
                               std::chrono::duration<double>(std::min(seconds, kMaxSeconds)));
  }

  std::uint64_t minimum_ = 0;
  Time period_start_ = Time::max();
  std::uint64_t written_bytes_ = 0;
  std::uint64_t last_started_bytes_ = 0;
  bool is_slow_ = false;
};

}  // namespace tiffin::store

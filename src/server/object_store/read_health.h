// Tracks whether reads from the bucket work and how fast they are, so that no hit is promised that
// would fail or take too long. Thread-safe.
#pragma once

#include <mutex>

#include "util/clock.h"
#include "util/sizes.h"

namespace tiffin::object_store {

// A load is split into ranges of at least this size, unless its blocks are scattered.
inline constexpr std::uint64_t kMinRangeBytes = kMiB;

class ReadHealth {
 public:
  using Seconds = std::chrono::duration<double>;

  explicit ReadHealth(unsigned connections) : connections_(connections) {}

  // False until the first listing, while listings fail, and for a while after a failed read.
  bool is_available() const;
  void set_listing_works(bool works);
  // Pauses reads, as a circuit breaker does. The pause doubles until a read succeeds.
  void record_failure();
  // `latency` is the time to the first byte, and `transfer` the time from then on.
  void record_read(Seconds latency, Seconds transfer, std::uint64_t bytes);

  // Returns how long ranges with this many bytes take. Measurements expire, and the estimate is
  // then 0, so that a bucket that was once slow is tried again.
  Seconds estimate(std::uint64_t ranges, std::uint64_t bytes) const;

 private:
  const unsigned connections_;
  mutable std::mutex mutex_;  // Guards all below.
  bool listing_works_ = false;
  Time paused_until_;
  Clock::duration pause_{};
  Time measured_until_;
  // Sums over the recent reads, which decay.
  double reads_ = 0;
  double bytes_ = 0;
  Seconds latency_{};
  Seconds transfer_{};
};

}  // namespace tiffin::object_store

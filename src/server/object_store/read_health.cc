#include "server/object_store/read_health.h"

namespace tiffin::object_store {
namespace {

constexpr std::chrono::seconds kFirstPause{2};
constexpr std::chrono::seconds kLongestPause{60};
constexpr std::chrono::seconds kMeasurementLifetime{30};
constexpr double kDecayPerRead = 1 - (1.0 / 64);

}  // namespace

bool ReadHealth::is_available() const {
  const std::scoped_lock lock(mutex_);
  return listing_works_ && Clock::now() >= paused_until_;
}

void ReadHealth::set_listing_works(bool works) {
  const std::scoped_lock lock(mutex_);
  listing_works_ = works;
}

void ReadHealth::record_failure() {
  const std::scoped_lock lock(mutex_);
  // Parallel reads fail together, and count once.
  if (Clock::now() < paused_until_) return;
  pause_ = std::clamp<Clock::duration>(2 * pause_, kFirstPause, kLongestPause);
  paused_until_ = Clock::now() + pause_;
}

void ReadHealth::record_read(Seconds latency, Seconds transfer, std::uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const Time now = Clock::now();
  if (now >= paused_until_) pause_ = {};
  const double kept = now < measured_until_ ? kDecayPerRead : 0;
  measured_until_ = now + kMeasurementLifetime;
  reads_ = (kept * reads_) + 1;
  bytes_ = (kept * bytes_) + static_cast<double>(bytes);
  latency_ = (kept * latency_) + latency;
  transfer_ = (kept * transfer_) + transfer;
}

ReadHealth::Seconds ReadHealth::estimate(std::uint64_t ranges, std::uint64_t bytes) const {
  const std::scoped_lock lock(mutex_);
  if (ranges == 0 || Clock::now() >= measured_until_) return {};
  const auto rounds = static_cast<double>(divide_up(ranges, connections_));
  const auto streams = static_cast<double>(std::min<std::uint64_t>(ranges, connections_));
  return (rounds * latency_ / reads_) + (static_cast<double>(bytes) / streams * transfer_ / bytes_);
}

}  // namespace tiffin::object_store

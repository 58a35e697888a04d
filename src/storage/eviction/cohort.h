// The terms in which the adaptive policy learns. docs/eviction.md has the whole method.
#pragma once

#include <cstdint>

#include "storage/eviction/kinds.h"

namespace tiffin::eviction {

// Time is counted in what the cache takes in, so it needs no clock and suits any rate of traffic.
using Epoch = std::uint32_t;  // It wraps, so only differences mean anything.
inline constexpr std::uint32_t kEpochsPerCapacity = 128;
// Older uses are forgotten.
inline constexpr std::uint32_t kHorizon = 8 * kEpochsPerCapacity;

// Evidence after one more epoch: it counts for 1/e after one horizon. Without the floor it would
// end in subnormal numbers, which are slow.
inline float faded(float sum) { return sum > 1e-6F || sum < -1e-6F ? sum - (sum / kHorizon) : 0; }

// The objects of one kind that were last used in one epoch. All have the same prospects.
struct Cohort {
  bool operator==(const Cohort&) const = default;

  Kind kind = 0;
  Epoch epoch = 0;
};

}  // namespace tiffin::eviction

// The simulation's only source of randomness. It avoids the standard distributions, whose results
// differ between standard libraries.
#pragma once

#include <cstdint>
#include <random>

#include "util/clock.h"

namespace tiffin::simulation {

using Duration = Clock::duration;
using namespace std::chrono_literals;

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t next() { return engine_(); }
  std::size_t below(std::size_t limit) { return engine_() % limit; }
  bool one_in(std::size_t count) { return below(count) == 0; }
  Duration between(Duration least, Duration most) {
    const auto range = static_cast<std::size_t>((most - least).count());
    return least + Duration(static_cast<Duration::rep>(below(range + 1)));
  }
  template <class Range>
  auto& pick(Range& range) {
    return range[below(std::size(range))];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace tiffin::simulation

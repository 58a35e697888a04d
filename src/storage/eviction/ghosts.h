// A bounded, approximate memory of evicted keys. A mistake costs only a wrong statistic.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>

#include "storage/eviction/cohort.h"

namespace tiffin::eviction {

// One cache line of sixteen ghosts for each resident object.
class Ghosts {
 public:
  // Returns the ghost that it has no room for, if any: this one or an older one.
  std::optional<Cohort> add(std::uint64_t fingerprint, Cohort ghost, Epoch now,
                            std::uint32_t residents);
  std::optional<Cohort> take(std::uint64_t fingerprint, Epoch now);

 private:
  struct Entry {
    std::uint32_t tag : 14;  // 0 is empty.
    std::uint32_t epoch : 11;
    std::uint32_t kind : 7;
  };
  using Line = std::array<Entry, 16>;
  struct Free {
    void operator()(Line* lines) const { std::free(lines); }
  };
  struct Table {
    Line& line_of(std::uint64_t fingerprint) const {
      return lines.get()[((fingerprint >> 32U) * size) >> 32U];
    }
    std::unique_ptr<Line, Free> lines;
    std::uint32_t size = 0;
  };

  static std::uint32_t age_of(Entry entry, Epoch now);
  static Cohort ghost_of(Entry entry, Epoch now);
  void fit(std::uint32_t residents, Epoch now);

  // A table is never rehashed: the one that was outgrown is still read, until its ghosts expire.
  Table current_;
  Table outgrown_;
  Epoch grown_at_ = 0;
  std::uint32_t swept_ = 0;
};

}  // namespace tiffin::eviction

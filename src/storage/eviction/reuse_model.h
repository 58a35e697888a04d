// Learns how likely each kind of object is to be used at each age.
//
// An object "waits" from one use until the next, whether it is resident or a ghost. So what is
// learned does not depend on what was evicted, and a wait that is cut short adds no bias.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "storage/eviction/cohort.h"

namespace tiffin::eviction {

class ReuseModel {
 public:
  // These four take only cohorts within the horizon.
  void begin_wait(Cohort cohort);
  void abandon_wait(Cohort cohort);
  void end_wait(Cohort cohort);
  std::uint32_t waiting(Cohort cohort) const {
    return kinds_[cohort.kind].waiting[cohort.epoch % kHorizon];
  }

  // `now` is one after the epoch that has ended.
  void begin_epoch(Epoch now);
  // Those that had objects waiting when the epoch began. Most traffic has only a few.
  const std::vector<Kind>& live_kinds() const { return live_; }
  // Rises with the hits that such an object can expect for each epoch of stay. Below 2^15.
  std::uint16_t score(Kind kind, std::uint32_t age) const;
  // How soon a reuse at this age is among all reuses: 0 to kPaces - 1.
  unsigned pace_of(std::uint32_t age) const { return paces_[bin_of(age)]; }
  // By more than chance would give.
  bool do_kinds_differ() const { return do_kinds_differ_; }
  float objects_per_run() const { return objects_per_run_; }

 private:
  static constexpr unsigned kAgeBins = 36;
  using ByAge = std::array<float, kAgeBins>;
  using ByKind = std::array<float, kKinds>;
  struct Evidence {
    ByAge reuses{};
    ByAge exposure{};  // In objects times epochs.
  };
  struct Record {
    std::array<std::uint32_t, kHorizon> waiting{};
    std::array<std::uint32_t, kAgeBins> waiting_by_age{};
    std::uint64_t all_waiting = 0;
    Evidence evidence;  // It fades, so that old habits are unlearned.
    ByAge worth{};
    bool is_live = false;
  };

  static unsigned bin_of(std::uint32_t age);
  static ByAge worth_of(const ByAge& hazard);
  void grow_older(Record& record) const;
  Evidence pool() const;
  ByAge hazard_of(const Evidence& pooled) const;
  ByKind fit_scales(const ByAge& pooled_hazard);
  bool differ(const ByKind& seen, const ByKind& expected) const;
  void estimate();

  std::array<Record, kKinds> kinds_;
  std::vector<Kind> live_;
  ByAge pooled_worth_{};
  bool do_kinds_differ_ = false;
  Epoch now_ = 0;
  std::array<std::uint8_t, kAgeBins> paces_{};
  // The blocks of a prompt come back together, as a run, and are one piece of evidence.
  float runs_ = 0;
  float objects_per_run_ = 1;
  Cohort last_reused_;
};

}  // namespace tiffin::eviction

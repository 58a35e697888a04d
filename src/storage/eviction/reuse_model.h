// Estimates the hit density of each reuse class at each age, by survival analysis.
//
// An observation starts at a use of an object and ends at its next use. It goes on while the object
// is a ghost, so the estimates do not depend on what was evicted. If the object is removed or its
// ghost is dropped, the observation is censored: its time so far counts, but no reuse does.
//
// The hazard is the rate of reuse at an age: reuses divided by exposure (the object-epochs spent at
// that age). Most classes have little data, so the estimate is built in steps:
// 1. Compute the baseline hazard of all classes pooled.
// 2. Scale it for each class by observed over expected reuses (a proportional-hazards model).
// 3. Use that as the prior for the class's own counts at each age (a gamma-Poisson estimate).
// 4. Convert the hazards to hit densities.
//
// The blocks of a prompt are reused together, so they are not independent samples. Consecutive
// reuses from one cohort form a burst, and priors and significance tests count in bursts.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "storage/eviction/cohort.h"

namespace tiffin::eviction {

class ReuseModel {
 public:
  // The cohort given to these four functions must be younger than kHorizon.
  void begin_wait(Cohort cohort);
  void abandon_wait(Cohort cohort);
  void end_wait(Cohort cohort);
  // The number of open observations.
  std::uint32_t waiting(Cohort cohort) const {
    return kinds_[cohort.kind].waiting[cohort.epoch % kHorizon];
  }

  // Ages all observations by one epoch. `now` must be the previous epoch plus one.
  void begin_epoch(Epoch now);
  // The classes that have open observations or recent reuses. Most workloads have only a few.
  const std::vector<Kind>& live_kinds() const { return live_; }
  // The hit density as an integer below 2^15 that sorts in the same order.
  std::uint16_t score(Kind kind, std::uint32_t age) const;
  // The quartile (0 to 3) of a reuse at this age among the ages of all reuses.
  unsigned pace_of(std::uint32_t age) const { return paces_[bin_of(age)]; }
  // Whether the classes' reuse rates differ with statistical significance.
  bool do_kinds_differ() const { return do_kinds_differ_; }
  float objects_per_run() const { return objects_per_run_; }

 private:
  static constexpr unsigned kAgeBins = 36;
  using ByAge = std::array<float, kAgeBins>;
  using ByKind = std::array<float, kKinds>;
  struct Evidence {
    ByAge reuses{};
    ByAge exposure{};  // In object-epochs.
  };
  struct Record {
    // By the epoch of the last use, modulo kHorizon.
    std::array<std::uint32_t, kHorizon> waiting{};
    std::array<std::uint32_t, kAgeBins> waiting_by_age{};
    std::uint64_t all_waiting = 0;
    Evidence evidence;  // Decays, so that the model follows a changing workload.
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
  float runs_ = 0;
  float objects_per_run_ = 1;
  Cohort last_reused_;
};

}  // namespace tiffin::eviction

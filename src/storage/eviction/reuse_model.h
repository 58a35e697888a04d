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
  void start_observation(Cohort cohort);
  void censor_observation(Cohort cohort);
  void record_reuse(Cohort cohort);
  // The number of open observations.
  std::uint32_t at_risk(Cohort cohort) const {
    return classes_[cohort.reuse_class].at_risk[cohort.epoch % kHorizon];
  }

  // Ages all observations by one epoch. `now` must be the previous epoch plus one.
  void begin_epoch(Epoch now);
  // The classes that have open observations or recent reuses. Most workloads have only a few.
  const std::vector<ReuseClass>& active_classes() const { return active_; }
  // The hit density as an integer below 2^15 that sorts in the same order.
  std::uint16_t score(ReuseClass reuse_class, std::uint32_t age) const;
  // The quartile (0 to 3) of a reuse at this age among the ages of all reuses.
  unsigned inter_arrival_bucket(std::uint32_t age) const {
    return inter_arrival_buckets_[bin_of(age)];
  }
  // Whether the classes' reuse rates differ with statistical significance.
  bool classes_differ() const { return classes_differ_; }
  float objects_per_burst() const { return objects_per_burst_; }

 private:
  static constexpr unsigned kAgeBins = 36;
  using ByAge = std::array<float, kAgeBins>;
  using ByClass = std::array<float, kReuseClasses>;
  struct Counts {
    ByAge reuses{};
    ByAge exposure{};  // In object-epochs.
  };
  struct ClassStats {
    // By the epoch of the last use, modulo kHorizon.
    std::array<std::uint32_t, kHorizon> at_risk{};
    std::array<std::uint32_t, kAgeBins> at_risk_by_age{};
    std::uint64_t total_at_risk = 0;
    Counts counts;  // Decays, so that the model follows a changing workload.
    ByAge hit_density{};
    bool is_active = false;
  };

  static unsigned bin_of(std::uint32_t age);
  static ByAge hit_density_of(const ByAge& hazard);
  void advance_ages(ClassStats& stats) const;
  Counts pooled_counts() const;
  ByAge smoothed_hazard(const Counts& pooled) const;
  ByClass fit_scales(const ByAge& baseline_hazard);
  bool is_significant(const ByClass& observed, const ByClass& expected) const;
  void estimate();

  std::array<ClassStats, kReuseClasses> classes_;
  std::vector<ReuseClass> active_;
  ByAge baseline_hit_density_{};
  bool classes_differ_ = false;
  Epoch now_ = 0;
  std::array<std::uint8_t, kAgeBins> inter_arrival_buckets_{};
  float bursts_ = 0;
  float objects_per_burst_ = 1;
  Cohort last_reused_;
};

}  // namespace tiffin::eviction

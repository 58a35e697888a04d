// Decides whether the learned eviction order is safe to use, by simulating two caches of the real
// capacity: one with that order and one with LRU. Both track fractions of cohorts, not objects. A
// reuse is scored against what was learned before it, so an overfitted or outdated model loses.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "storage/eviction/cohort.h"
#include "storage/eviction/reuse_model.h"

namespace tiffin::eviction {

class Trial {
 public:
  // Credits each cache with the fraction of the cohort that it has. The age must be below kHorizon.
  void count_reuse(Cohort cohort);
  // Evicts from both caches down to `capacity` objects. Call it after the model's begin_epoch().
  void begin_epoch(Epoch now, const ReuseModel& model, std::uint32_t room);
  // Whether the learned order loses under 1% of LRU's hits, at the lower confidence bound.
  bool favours_learning() const { return favours_learning_; }

 private:
  struct Candidate {
    Cohort cohort;
    std::uint64_t order = 0;
  };

  void evict_oldest(Epoch now, const ReuseModel& model, float room);
  void evict_least_worth(Epoch now, const ReuseModel& model, float room);
  void end_run();

  // The fraction of each cohort that is resident, by epoch modulo kHorizon.
  std::array<float, kHorizon> kept_by_lru_{};
  std::array<std::array<float, kHorizon>, kKinds> kept_by_worth_{};
  std::vector<Candidate> candidates_;  // The cohorts that are resident in the learned cache.
  // These three decay. `lead_` is the learned cache's hits minus LRU's; `variance_` is its
  // variance.
  float lru_hits_ = 0;
  float lead_ = 0;
  float variance_ = 0;
  // Hits within a prompt are correlated, so a burst counts as one sample in the variance.
  Cohort run_;
  float run_lead_ = 0;
  bool is_coarse_ = false;
  bool favours_learning_ = false;
};

}  // namespace tiffin::eviction

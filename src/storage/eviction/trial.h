// Tries the learned order against LRU, in two imagined caches that hold whole cohorts. Each reuse
// is judged by what was learned before it, so a model that only fits noise or the past loses.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "storage/eviction/cohort.h"
#include "storage/eviction/reuse_model.h"

namespace tiffin::eviction {

class Trial {
 public:
  // Only for a cohort within the horizon.
  void count_reuse(Cohort cohort);
  // Evicts from both caches until each has `room` objects. The model has begun this epoch already.
  void begin_epoch(Epoch now, const ReuseModel& model, std::uint32_t room);
  // Whether, even with some bad luck, the learned order loses under a hundredth of LRU's hits.
  bool favours_learning() const { return favours_learning_; }

 private:
  struct Candidate {
    Cohort cohort;
    std::uint64_t order = 0;
  };

  void evict_oldest(Epoch now, const ReuseModel& model, float room);
  void evict_least_worth(Epoch now, const ReuseModel& model, float room);
  void end_run();

  // The part of each cohort that is still there.
  std::array<float, kHorizon> kept_by_lru_{};
  std::array<std::array<float, kHorizon>, kKinds> kept_by_worth_{};
  std::vector<Candidate> candidates_;  // Those that the second cache has some of.
  // These fade.
  float lru_hits_ = 0;
  float lead_ = 0;
  float variance_ = 0;
  // The blocks of one prompt are one throw of the dice.
  Cohort run_;
  float run_lead_ = 0;
  bool is_coarse_ = false;
  bool favours_learning_ = false;
};

}  // namespace tiffin::eviction

#include "storage/eviction/trial.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace tiffin::eviction {
namespace {

// Lowers the resident fraction of a cohort to what fits in `capacity`, and subtracts its objects.
void keep_what_fits(std::uint64_t objects, float& kept, float& room) {
  const auto count = static_cast<float>(objects);
  if (kept * count > room) kept = room / count;
  room = std::max(0.0F, room - (kept * count));
}

}  // namespace

void Trial::count_reuse(Cohort cohort) {
  if (cohort != run_) end_run();
  run_ = cohort;
  const std::uint32_t column = cohort.epoch % kHorizon;
  lru_hits_ += kept_by_lru_[column];
  run_lead_ += kept_by_worth_[cohort.kind][column] - kept_by_lru_[column];
}

void Trial::begin_epoch(Epoch now, const ReuseModel& model, std::uint32_t room) {
  constexpr float kAllowedLoss = 0.01F;
  constexpr float kCoarseLoss = -0.1F;
  constexpr float kFewRuns = 32;
  // The variance includes this many bursts of misses that the lead may not show yet.
  constexpr float kUnseenRuns = 8;
  end_run();
  const float run = model.objects_per_run();
  // If the classes do not differ significantly, a small lead is probably noise.
  const float deviations = model.do_kinds_differ() ? 1 : 3;
  const float bad_luck = deviations * std::sqrt(variance_ + (kUnseenRuns * run * run));
  // If a few prompts fill the cache, the simulation is imprecise, so a lead of 10% is required.
  if (room != UINT32_MAX) is_coarse_ = static_cast<float>(room) < kFewRuns * run;
  favours_learning_ = lead_ + ((is_coarse_ ? kCoarseLoss : kAllowedLoss) * lru_hits_) > bad_luck;
  lru_hits_ = faded(lru_hits_);
  lead_ = faded(lead_);
  variance_ = faded(faded(variance_));

  kept_by_lru_[now % kHorizon] = 1;
  for (auto& kept : kept_by_worth_) kept[now % kHorizon] = 1;
  evict_oldest(now, model, static_cast<float>(room));
  evict_least_worth(now, model, static_cast<float>(room));
}

void Trial::evict_oldest(Epoch now, const ReuseModel& model, float room) {
  for (std::uint32_t age = 1; age < kHorizon; ++age) {
    float& kept = kept_by_lru_[(now - age) % kHorizon];
    if (kept == 0) continue;
    std::uint64_t objects = 0;
    for (const Kind kind : model.live_kinds()) objects += model.waiting({kind, now - age});
    keep_what_fits(objects, kept, room);
  }
}

void Trial::evict_least_worth(Epoch now, const ReuseModel& model, float room) {
  // Objects join a cohort only in its first two epochs, except in kAbandonedBranch. So only those
  // cohorts are collected again.
  constexpr std::uint32_t kOpenAges = 3;
  std::erase_if(candidates_, [&](const Candidate& old) {
    const std::uint32_t age = now - old.cohort.epoch;
    return age < kOpenAges || age >= kHorizon || old.cohort.kind == kPassedOver;
  });
  const auto kept_of = [this](Cohort cohort) -> float& {
    return kept_by_worth_[cohort.kind][cohort.epoch % kHorizon];
  };
  const auto is_gone = [&](const Candidate& candidate) {
    return model.waiting(candidate.cohort) == 0 || kept_of(candidate.cohort) == 0;
  };
  for (const Kind kind : model.live_kinds()) {
    for (std::uint32_t age = 1; age < (kind == kPassedOver ? kHorizon : kOpenAges); ++age) {
      if (const Candidate young{{kind, now - age}}; !is_gone(young)) candidates_.push_back(young);
    }
  }
  std::erase_if(candidates_, is_gone);
  for (auto& [cohort, order] : candidates_) {
    const std::uint32_t age = now - cohort.epoch;
    order = (((model.score(cohort.kind, age) + 1U) * kHorizon) - age) * std::uint64_t{kKinds} +
            cohort.kind;
  }
  std::ranges::sort(candidates_, std::greater(), &Candidate::order);
  for (const auto& [cohort, order] : candidates_)
    keep_what_fits(model.waiting(cohort), kept_of(cohort), room);
}

void Trial::end_run() {
  lead_ += run_lead_;
  variance_ += run_lead_ * run_lead_;
  run_lead_ = 0;
}

}  // namespace tiffin::eviction

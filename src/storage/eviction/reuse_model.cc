#include "storage/eviction/reuse_model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

namespace tiffin::eviction {
namespace {

// The weights of the priors, in bursts: an estimate is halfway between its prior and its data after
// so many. The first is for a group of classes; the second for one class or one age bin.
constexpr float kRunsForGroup = 8;
constexpr float kRunsForKind = 32;

// Age bins are logarithmic, with four bins for each doubling of age.
constexpr std::uint32_t first_age_of(unsigned bin) {
  return bin < 4 ? bin : (4 + (bin % 4)) << ((bin / 4) - 1);
}

float sum_of(std::span<const float> counts) {
  return std::accumulate(counts.begin(), counts.end(), 0.0F);
}

}  // namespace

unsigned ReuseModel::bin_of(std::uint32_t age) {
  static_assert(first_age_of(kAgeBins) == kHorizon);
  if (age < 4) return age;
  const auto shift = static_cast<unsigned>(std::bit_width(age)) - 3;
  return (4 * shift) + (age >> shift);
}

void ReuseModel::begin_wait(Cohort cohort) {
  Record& record = kinds_[cohort.kind];
  ++record.waiting[cohort.epoch % kHorizon];
  ++record.waiting_by_age[bin_of(now_ - cohort.epoch)];
  ++record.all_waiting;
}

void ReuseModel::abandon_wait(Cohort cohort) {
  Record& record = kinds_[cohort.kind];
  std::uint32_t& waiting = record.waiting[cohort.epoch % kHorizon];
  if (waiting == 0) return;  // A false match in the ghost cache.
  --waiting;
  --record.waiting_by_age[bin_of(now_ - cohort.epoch)];
  --record.all_waiting;
}

void ReuseModel::end_wait(Cohort cohort) {
  abandon_wait(cohort);
  ++kinds_[cohort.kind].evidence.reuses[bin_of(now_ - cohort.epoch)];
  if (cohort.kind == kCommon) return;
  if (cohort != last_reused_) ++runs_;
  last_reused_ = cohort;
}

void ReuseModel::begin_epoch(Epoch now) {
  now_ = now;
  runs_ = faded(runs_);
  live_.clear();
  for (Kind kind = 0; kind < kKinds; ++kind) {
    Record& record = kinds_[kind];
    if (record.all_waiting == 0 && !record.is_live) continue;
    if (!record.is_live) record.worth = pooled_worth_;
    grow_older(record);
    // A class with recent reuses keeps its estimate even if it has no open observation.
    record.is_live = record.all_waiting > 0 || sum_of(record.evidence.reuses) > 1;
    if (record.is_live) live_.push_back(kind);
  }
  // estimate() is the most expensive step, and its result changes little in one epoch.
  constexpr Epoch kEpochsPerEstimate = 4;
  if (now % kEpochsPerEstimate == 0) estimate();
}

std::uint16_t ReuseModel::score(Kind kind, std::uint32_t age) const {
  if (age >= kHorizon) return 0;
  const ByAge& worth = kinds_[kind].is_live ? kinds_[kind].worth : pooled_worth_;
  // A positive float's bits sort like its value. Densities within about 3% tie, and LRU decides.
  constexpr unsigned kDroppedBits = 18;
  return static_cast<std::uint16_t>(
      std::bit_cast<std::uint32_t>(worth[bin_of(std::max(age, 1U))]) >> kDroppedBits);
}

void ReuseModel::grow_older(Record& record) const {
  const std::uint32_t expired = std::exchange(record.waiting[now_ % kHorizon], 0);
  record.all_waiting -= expired;
  record.waiting_by_age.back() -= expired;
  for (unsigned bin = 1; bin < kAgeBins; ++bin) {
    const std::uint32_t arrived = record.waiting[(now_ - first_age_of(bin)) % kHorizon];
    record.waiting_by_age[bin - 1] -= arrived;
    record.waiting_by_age[bin] += arrived;
  }
  auto& [reuses, exposure] = record.evidence;
  for (unsigned bin = 1; bin < kAgeBins; ++bin) {
    exposure[bin] = faded(exposure[bin]) + static_cast<float>(record.waiting_by_age[bin]);
    reuses[bin] = faded(reuses[bin]);
  }
}

ReuseModel::Evidence ReuseModel::pool() const {
  Evidence pooled;
  for (const Kind kind : live_) {
    if (kind == kCommon) continue;
    for (unsigned bin = 1; bin < kAgeBins; ++bin) {
      pooled.reuses[bin] += kinds_[kind].evidence.reuses[bin];
      pooled.exposure[bin] += kinds_[kind].evidence.exposure[bin];
    }
  }
  return pooled;
}

// Step 1. A bin is smoothed with its two neighbours, the more so the fewer reuses it has.
ReuseModel::ByAge ReuseModel::hazard_of(const Evidence& pooled) const {
  ByAge hazard{};
  const float doubt = kRunsForKind * objects_per_run_;
  for (unsigned bin = 1; bin < kAgeBins; ++bin) {
    const float share = doubt / (pooled.reuses[bin] + doubt);
    const auto blend = [&](const ByAge& counts) {
      return counts[bin] + (share * (counts[bin - 1] + counts[std::min(bin + 1, kAgeBins - 1)]));
    };
    const float exposure = blend(pooled.exposure);
    hazard[bin] = exposure > 0 ? blend(pooled.reuses) / exposure : 0;
  }
  return hazard;
}

// Step 2. A class's scale is the product of a factor for each of its features and one of its own.
// Each factor is observed over expected reuses, shrunk towards 1. So a rare class gets most of its
// estimate from the classes that share its features.
ReuseModel::ByKind ReuseModel::fit_scales(const ByAge& pooled_hazard) {
  ByKind seen{};
  ByKind expected{};
  ByKind scales{};
  for (const Kind kind : live_) {
    const auto& [reuses, exposure] = kinds_[kind].evidence;
    seen[kind] = sum_of(reuses);
    expected[kind] =
        std::inner_product(exposure.begin(), exposure.end(), pooled_hazard.begin(), 0.0F);
    scales[kind] = 1;
  }
  do_kinds_differ_ = differ(seen, expected);
  const auto fit = [&](unsigned (*group_of)(Kind), float runs) {
    ByKind group_seen{};
    ByKind group_expected{};
    for (const Kind kind : live_) {
      group_seen[group_of(kind)] += seen[kind];
      group_expected[group_of(kind)] += scales[kind] * expected[kind];
    }
    const float doubt = runs * objects_per_run_;
    for (const Kind kind : live_)
      scales[kind] *=
          (group_seen[group_of(kind)] + doubt) / (group_expected[group_of(kind)] + doubt);
  };
  for (const auto group_of : {group_by_turn, group_by_suffix, group_by_pace})
    fit(group_of, kRunsForGroup);
  fit([](Kind kind) -> unsigned { return kind; }, kRunsForKind);
  return scales;
}

// A chi-squared test against the hypothesis that all classes have the baseline hazard, with each
// burst as one sample. It passes if the statistic is three standard deviations above its mean.
bool ReuseModel::differ(const ByKind& seen, const ByKind& expected) const {
  float misfit = 0;
  float terms = 0;
  for (const Kind kind : live_) {
    if (kind == kCommon) continue;
    const float surprise = (seen[kind] - expected[kind]) / objects_per_run_;
    const float noise = (seen[kind] + expected[kind]) / 2 / objects_per_run_;
    misfit += ((surprise * surprise) - noise) / (noise + 1);
    terms += noise * noise / ((noise + 1) * (noise + 1));
  }
  return misfit > 3 * std::sqrt(2 * terms);
}

// Recomputes the inter-arrival quartiles and all hit densities. The last loop is step 3.
void ReuseModel::estimate() {
  const Evidence pooled = pool();
  const float all_reuses = sum_of(pooled.reuses);
  objects_per_run_ = std::max(1.0F, all_reuses / std::max(runs_, 1.0F));
  float sooner = 0;
  for (unsigned bin = 0; bin < kAgeBins; ++bin) {
    const auto pace = static_cast<unsigned>(kPaces * sooner / (all_reuses + 1));
    paces_[bin] = static_cast<std::uint8_t>(std::min(pace, kPaces - 1));
    sooner += pooled.reuses[bin];
  }

  const ByAge pooled_hazard = hazard_of(pooled);
  pooled_worth_ = worth_of(pooled_hazard);
  const ByKind scale = fit_scales(pooled_hazard);
  const float doubt = kRunsForKind * objects_per_run_;
  for (const Kind kind : live_) {
    const auto& [reuses, exposure] = kinds_[kind].evidence;
    ByAge hazard{};
    for (unsigned bin = 1; bin < kAgeBins; ++bin) {
      const float prior = scale[kind] * pooled_hazard[bin];
      hazard[bin] = kind == kCommon
                        ? pooled_hazard[bin] + (reuses[bin] / (exposure[bin] + 1))
                        : prior * (reuses[bin] + doubt) / ((prior * exposure[bin]) + doubt);
    }
    kinds_[kind].worth = worth_of(hazard);
  }
}

// Step 4. The hit density at an age is the probability of a hit divided by the expected time in the
// cache, maximised over the age at which the object would be evicted. This is its Gittins index.
ReuseModel::ByAge ReuseModel::worth_of(const ByAge& hazard) {
  ByAge hits{};
  ByAge stay{};
  for (unsigned bin = 1; bin < kAgeBins; ++bin) {
    const auto width = static_cast<float>(first_age_of(bin + 1) - first_age_of(bin));
    hits[bin] = std::min(-std::expm1(-hazard[bin] * width), 0.999F);
    stay[bin] = hits[bin] > 0 ? hits[bin] / hazard[bin] : width;
  }
  ByAge worth{};
  for (unsigned from = 1; from < kAgeBins; ++from) {
    float unused = 1;
    float all_stay = 0;
    for (unsigned until = from; until < kAgeBins && unused > 1e-6F; ++until) {
      all_stay += unused * stay[until];
      unused *= 1 - hits[until];
      worth[from] = std::max(worth[from], (1 - unused) / all_stay);
    }
  }
  return worth;
}

}  // namespace tiffin::eviction

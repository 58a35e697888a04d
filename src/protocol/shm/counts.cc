#include "protocol/shm/counts.h"

#include <numeric>

namespace tiffin::index {
namespace {

Amount sum_of(const ReadCounts& counts, bool of_hits) {
  Amount sum;
  for (std::size_t fate = 0; fate < kFates; ++fate) {
    if (is_hit(static_cast<Fate>(fate)) == of_hits) sum += counts.by_fate[fate];
  }
  return sum;
}

}  // namespace

Amount ReadCounts::hits() const { return sum_of(*this, true); }

Amount ReadCounts::misses() const { return sum_of(*this, false); }

std::uint64_t Counts::ended() const {
  std::uint64_t sum = failed();
  for (const CallCounts& one : calls) sum = capped_sum(sum, one.succeeded());
  return sum;
}

std::uint64_t Counts::failed() const {
  std::uint64_t sum = 0;
  for (const CallCounts& one : calls)
    sum = std::accumulate(one.failures.begin(), one.failures.end(), sum, capped_sum);
  return sum;
}

Counts& Counts::operator+=(const Counts& other) {
  auto sum = std::bit_cast<CountWords>(*this);
  std::ranges::transform(sum, std::bit_cast<CountWords>(other), sum.begin(), capped_sum);
  return *this = std::bit_cast<Counts>(sum);
}

}  // namespace tiffin::index

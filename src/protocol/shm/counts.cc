#include "protocol/shm/counts.h"

#include <numeric>

namespace tiffin::shm {
namespace {

ReadAmount sum_of(const ReadTotals& counts, bool of_hits) {
  ReadAmount sum;
  for (std::size_t result = 0; result < kLookupResults; ++result) {
    if (is_hit(static_cast<LookupResult>(result)) == of_hits) sum += counts.by_result[result];
  }
  return sum;
}

}  // namespace

ReadAmount ReadTotals::hits() const { return sum_of(*this, true); }

ReadAmount ReadTotals::misses() const { return sum_of(*this, false); }

std::uint64_t Counts::finished() const {
  std::uint64_t sum = failed();
  for (const CallCounts& one : calls) sum = saturating_add(sum, one.succeeded());
  return sum;
}

std::uint64_t Counts::failed() const {
  std::uint64_t sum = 0;
  for (const CallCounts& one : calls)
    sum = std::accumulate(one.failures.begin(), one.failures.end(), sum, saturating_add);
  return sum;
}

Counts& Counts::operator+=(const Counts& other) {
  auto sum = std::bit_cast<CountWords>(*this);
  std::ranges::transform(sum, std::bit_cast<CountWords>(other), sum.begin(), saturating_add);
  return *this = std::bit_cast<Counts>(sum);
}

}  // namespace tiffin::shm

#include "coverage.h"

#include <cstdint>

namespace tiffin::fuzz {
namespace {

constexpr unsigned kCounterBits = 17;

// Threads race on these counters, but a lost count does no harm. libFuzzer finds the section.
[[gnu::section("__libfuzzer_extra_counters"),
  gnu::used]] alignas(64) std::uint8_t counters[1U << kCounterBits];
bool is_counting = false;

}  // namespace

void start_counting() { is_counting = true; }

// NOLINTNEXTLINE(readability-identifier-naming,bugprone-reserved-identifier)
extern "C" void __wrap___sanitizer_cov_trace_pc() {
  if (!is_counting) return;
  // An offset is the same wherever the program is loaded.
  const auto offset = reinterpret_cast<std::uintptr_t>(__builtin_return_address(0)) -
                      reinterpret_cast<std::uintptr_t>(&counters);
  std::uint8_t& counter = counters[(offset * 0x9e3779b97f4a7c15) >> (64 - kCounterBits)];
  if (counter < UINT8_MAX) ++counter;
}

}  // namespace tiffin::fuzz

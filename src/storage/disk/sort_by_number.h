// Sorts in linear time, so that a start-up takes time in proportion to the number of records.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

namespace tiffin::disk {

// A stable radix sort by the unsigned number that `number_of` returns for each item.
template <class T, class Projection>
void sort_by_number(std::vector<T>& items, Projection number_of) {
  constexpr unsigned kDigitBits = 11;
  constexpr std::uint64_t kDigitMask = (1U << kDigitBits) - 1;
  if (std::ranges::is_sorted(items, {}, number_of)) return;
  std::uint64_t varying_bits = 0;
  for (const T& item : items)
    varying_bits |= std::invoke(number_of, item) ^ std::invoke(number_of, items[0]);
  std::vector<T> sorted(items.size());
  for (unsigned shift = 0; shift < 64; shift += kDigitBits) {
    if (((varying_bits >> shift) & kDigitMask) == 0) continue;
    const auto digit_of = [&](const T& item) {
      return (std::invoke(number_of, item) >> shift) & kDigitMask;
    };
    std::array<std::size_t, kDigitMask + 1> starts{};
    for (const T& item : items) ++starts[digit_of(item)];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::size_t{0});
    for (const T& item : items) sorted[starts[digit_of(item)]++] = item;
    items.swap(sorted);
  }
}

}  // namespace tiffin::disk

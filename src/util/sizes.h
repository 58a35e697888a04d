// Constants and arithmetic for byte counts, and their conversion to and from text.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin {

inline constexpr std::uint64_t kKiB = 1024;
inline constexpr std::uint64_t kMiB = 1024 * kKiB;
inline constexpr std::uint64_t kGiB = 1024 * kMiB;

constexpr std::uint64_t divide_up(std::uint64_t value, std::uint64_t unit) {
  return (value + unit - 1) / unit;
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return divide_up(value, unit) * unit;
}

// An index entry has 48 bits for a size, so a larger size from another node is a protocol error.
inline constexpr std::uint64_t kMaxValueBytes = (std::uint64_t{1} << 48U) - 1;

// Values take whole cache lines of the arena, so that no two share one.
inline constexpr std::uint64_t kGranuleBytes = 64;

constexpr std::uint64_t footprint(std::uint64_t value_bytes) {
  return round_up(value_bytes, kGranuleBytes);
}

// Accepts text such as "4GiB", "1.5 g" or "4096". KiB and K are powers of 1024, and KB of 1000.
Result<std::uint64_t> parse_size(std::string_view text);

std::string format_size(std::uint64_t bytes);

}  // namespace tiffin

// Parses the durations that flags and files give.
#pragma once

#include <charconv>
#include <chrono>
#include <map>
#include <memory>
#include <string_view>

#include "util/errors.h"

namespace tiffin::cli {

inline Result<std::chrono::seconds> parse_duration(std::string_view text) {
  static const std::map<std::string_view, std::int64_t> seconds_per_unit{
      {"s", 1}, {"m", 60}, {"h", 60 * 60}, {"d", 24 * 60 * 60}};
  std::uint32_t count = 0;
  const char* const end = std::to_address(text.end());
  const auto parsed = std::from_chars(std::to_address(text.begin()), end, count);
  const auto unit = seconds_per_unit.find({parsed.ptr, end});
  if (parsed.ec != std::errc() || count == 0 || unit == seconds_per_unit.end()) {
    return invalid("'{}' is not a duration; give a whole number and a unit: 90s, 30m, 24h or 7d",
                   printable(text));
  }
  return std::chrono::seconds(count * unit->second);
}

}  // namespace tiffin::cli

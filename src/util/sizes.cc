#include "util/sizes.h"

#include <bit>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

#include "util/errors.h"

namespace tiffin {
namespace {

std::optional<double> unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t power = std::string_view("kmgtp").find(unit[0]);
  if (power == std::string_view::npos) return std::nullopt;
  const std::string_view rest = unit.substr(1);
  if (rest == "b") return std::pow(1000.0, power + 1);
  if (rest.empty() || rest == "i" || rest == "ib") return std::pow(1024.0, power + 1);
  return std::nullopt;
}

}  // namespace

Result<std::uint64_t> parse_size(std::string_view text) {
  const std::size_t start = std::min(text.find_first_not_of(" \t"), text.size());
  const char* const end = text.data() + text.size();
  double number = 0;
  const auto parsed = std::from_chars(text.data() + start, end, number, std::chars_format::fixed);
  std::string unit;
  for (const char character : std::string_view(parsed.ptr, end)) {
    const auto byte = static_cast<unsigned char>(character);
    if (std::isspace(byte) == 0) unit += static_cast<char>(std::tolower(byte));
  }
  const std::optional<double> scale = unit_bytes(unit);
  const bool in_range = scale && number >= 0 && number * *scale < 0x1p62;
  if (parsed.ec != std::errc() || !in_range) {
    return invalid("'{}' is not a size; write a number and a unit, such as 512MiB or 4GiB",
                   printable(text));
  }
  return static_cast<std::uint64_t>(number * *scale);
}

std::string format_size(std::uint64_t bytes) {
  if (bytes < kKiB) return fmt::format("{} B", bytes);
  constexpr std::string_view kPrefixes = "KMGTPE";
  const int power = (static_cast<int>(std::bit_width(bytes)) - 1) / 10;
  return fmt::format("{:.4g} {}iB", std::ldexp(static_cast<double>(bytes), -10 * power),
                     kPrefixes[static_cast<std::size_t>(power - 1)]);
}

}  // namespace tiffin

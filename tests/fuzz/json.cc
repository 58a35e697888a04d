// Helpers for the fuzz targets that read JSON.
#include <nlohmann/json.hpp>
#include <random>

#include "apps/http/route.h"
#include "fuzz.h"

namespace tiffin::fuzz {
namespace {

using http::Json;

void collect_values(Json& value, std::vector<Json*>& values) {
  values.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& inner : value) collect_values(inner, values);
}

}  // namespace

std::string mutate_json(std::string_view input, unsigned seed, const Seeds& donors) {
  static const Json extremes =
      Json::parse(R"([null, true, "", "\u001b", [], {}, [[[]]], -1, 0, 1, 2,
      3, 0.5, 4096, 4097, 65536, 2147483648, 4294967296, 4294967297, 18446744073709551615,
      -9223372036854775808, 1e19, 1e308])");
  std::minstd_rand random(seed);
  Json root = Json::parse(input, nullptr, false);
  Json donor = Json::parse(donors[random() % donors.size()], nullptr, false);
  if (!root.is_object() || !donor.is_object()) return {};
  const auto any_member = [&](Json& object) {
    return std::next(object.begin(), static_cast<std::ptrdiff_t>(random() % object.size()));
  };
  std::vector<Json*> values;
  collect_values(root, values);
  Json& value = *values[random() % values.size()];
  if (!value.is_object()) {
    value = extremes[random() % extremes.size()];
  } else if (!value.empty() && random() % 2 == 0) {
    value.erase(any_member(value));
  } else {
    const auto member = any_member(donor);
    value[member.key()] = *member;
  }
  return root.dump();
}

std::string with_deep_nesting(std::string_view input) {
  constexpr std::string_view kMark = "[[[]]]";
  constexpr std::size_t kDepth = 20'000;
  std::string text(input);
  if (const std::size_t i = text.find(kMark); i != std::string::npos)
    text.replace(i, kMark.size(), std::string(kDepth, '[') + std::string(kDepth, ']'));
  return text;
}

// This uses the JSON library's check, which is independent of Tiffin's.
bool is_utf8(std::string_view text) {
  const Json value(text);
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) ==
         value.dump(-1, ' ', false, Json::error_handler_t::ignore);
}

}  // namespace tiffin::fuzz

// Suggests the intended name for a misspelt command, flag or config key.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace tiffin::cli {

// Counts insertions, deletions, substitutions and transpositions. Cuts `one` to 64 characters.
inline std::size_t edit_distance(std::string_view one, std::string_view other) {
  constexpr std::size_t kMaxLength = 64;
  one = one.substr(0, kMaxLength);
  std::vector cost(one.size() + 1, std::vector<std::size_t>(other.size() + 1));
  for (std::size_t i = 0; i <= one.size(); ++i) {
    for (std::size_t j = 0; j <= other.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                             cost[i - 1][j - 1] + (one[i - 1] == other[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && one[i - 1] == other[j - 2] && one[i - 2] == other[j - 1])
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
    }
  }
  return cost.back().back();
}

inline bool is_typo(std::string_view word, std::string_view name) {
  return edit_distance(word, name) <= (name.size() > 5 ? 2U : 1U);
}

// Returns the nearest name that `word` is a typo of, contains, or is contained in. Returns an empty
// string if there is none.
inline std::string suggest(std::string_view word, std::vector<std::string> names) {
  std::erase_if(names, [&](std::string_view name) {
    const bool overlaps = word.find(name) != word.npos || name.find(word) != name.npos;
    return !is_typo(word, name) && !(overlaps && word.size() > 2);
  });
  if (names.empty()) return {};
  return std::ranges::min(names, {}, [&](const auto& name) { return edit_distance(word, name); });
}

}  // namespace tiffin::cli

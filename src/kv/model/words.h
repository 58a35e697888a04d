// Helpers for lists of names that are written as one whitespace-separated string.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

namespace tiffin::model {

inline std::vector<std::string_view> split_words(std::string_view text,
                                                 std::string_view separators = " \n") {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find_first_of(separators), text.size());
    if (end > 0) words.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return words;
}

inline bool has_word(std::string_view list, std::string_view word) {
  return std::ranges::count(split_words(list), word) > 0;
}

}  // namespace tiffin::model

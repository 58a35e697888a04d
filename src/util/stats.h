// Typed access to the statistics that a node returns.
#pragma once

#include <string>
#include <string_view>

#include "tiffin/types.h"

namespace tiffin {

// Returns 0, or empty text, if the node does not report `name`.
template <class T>
T get_stat(const Stats& stats, std::string_view name) {
  const auto found = stats.find(std::string(name));
  const T* const value = found != stats.end() ? std::get_if<T>(&found->second) : nullptr;
  return value != nullptr ? *value : T();
}

}  // namespace tiffin

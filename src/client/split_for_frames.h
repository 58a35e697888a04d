// Splits a batch into parts that fit one frame each, so that no request occupies the node for long.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "protocol/wire/codec.h"

namespace tiffin::client {

template <class T>
std::vector<std::span<T>> split_for_frames(std::span<T> items) {
  std::vector<std::span<T>> parts;
  for (std::size_t i = 0; i < items.size(); i += wire::kMaxListItems) {
    parts.push_back(items.subspan(i, std::min(wire::kMaxListItems, items.size() - i)));
  }
  return parts;
}

}  // namespace tiffin::client

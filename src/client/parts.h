#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "protocol/wire/codec.h"

namespace tiffin::client {

// Cuts a batch into the parts that fit one frame each, so that no client holds the node for long.
template <class T>
std::vector<std::span<T>> parts_of(std::span<T> items) {
  std::vector<std::span<T>> parts;
  for (std::size_t at = 0; at < items.size(); at += wire::kMaxListItems) {
    parts.push_back(items.subspan(at, std::min(wire::kMaxListItems, items.size() - at)));
  }
  return parts;
}

}  // namespace tiffin::client

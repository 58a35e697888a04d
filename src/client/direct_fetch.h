// Reading values from the node's drives into a GPU, past the arena.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "client/lookup.h"

namespace tiffin::client {

// A verified value in the GPU's memory.
struct Staged {
  std::size_t position;
  std::span<const std::byte> bytes;
};

// If the client reads directly and the call has a GPU: calls `use` with groups of those `positions`
// that are on disk, and takes them off the list. What cannot be read in this way, for any reason,
// stays on it for fetch(). Counts as that does.
Status fetch_directly(Call& call, Lookup& lookup, std::vector<std::size_t>& positions,
                      const std::function<Status(std::span<const Staged>)>& use);

}  // namespace tiffin::client

// Reads values from the node's drives into a GPU with GPUDirect Storage, bypassing the arena.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "client/lookup.h"

namespace tiffin::client {

// A verified value in the GPU's memory.
struct StagedValue {
  std::size_t key_index;
  std::span<const std::byte> bytes;
};

// Does nothing unless direct reads are enabled and the call has a GPU. Calls `use` with groups of
// the values that are on disk, and removes them from `key_indices`. Values that cannot be read this
// way, for any reason, stay in the list for fetch(). Hits are reported as in fetch().
Status fetch_directly(Call& call, Lookup& lookup, std::vector<std::size_t>& key_indices,
                      const std::function<Status(std::span<const StagedValue>)>& use);

}  // namespace tiffin::client

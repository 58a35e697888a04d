// Brings the values that a lookup found into memory, from the disk or from other nodes.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "client/lookup.h"

namespace tiffin::client {

// Calls `use` with groups of `key_indices` whose values are in memory: first all that are there
// already, then the others as they arrive. A lost value becomes a miss in the lookup instead. `use`
// should release what it has copied, to free memory for the rest. Each value is reported to the
// eviction policy. A call with a GPU must read remote values with read_remotely() instead.
Status fetch(Call& call, Lookup& lookup, std::vector<std::size_t> key_indices,
             const std::function<Status(std::span<const std::size_t>)>& use);

// Asks the node to start reading these values from disk, without waiting.
void read_ahead(const Call& call, std::span<const shm::Slot> slots);

}  // namespace tiffin::client

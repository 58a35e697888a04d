// Reading what a lookup found, wherever it lies.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "client/lookup.h"

namespace tiffin::client {

// Calls `use` with groups of `positions` whose values are in memory: first all that are there
// already, then the others as they arrive from the disk or from other nodes. A value that is lost
// becomes absent in the lookup instead. `use` should release what it has copied, to make room for
// the rest. Tells the eviction policy of each. A call with a GPU gives no position that is
// elsewhere, but reads those with read_remotely().
Status fetch(Call& call, Lookup& lookup, std::vector<std::size_t> positions,
             const std::function<Status(std::span<const std::size_t>)>& use);

// Asks the node to start reading these from disk. Does not wait.
void read_ahead(const Call& call, std::span<const index::Slot> slots);

}  // namespace tiffin::client

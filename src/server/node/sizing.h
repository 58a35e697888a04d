// Chooses the size of the index from the memory that the host has available.
#pragma once

#include <cstdint>

#include "storage/memory/headroom.h"
#include "tiffin/node.h"

namespace tiffin::node {

// Returns a number of entries such that the arena and a full index together fit in `headroom`.
Result<std::uint32_t> choose_max_objects(const NodeOptions& options,
                                         const memory::Headroom& headroom);

}  // namespace tiffin::node

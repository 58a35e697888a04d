// The host's NUMA nodes, and tying memory to one.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "base/shared_memory.h"

namespace tiffin::memory {

// By node: the bytes that are free or that the kernel can reclaim. Nodes without memory are left
// out, and a kernel without NUMA has none.
std::map<unsigned, std::uint64_t> measure_numa_nodes();

// Such as "node 0 has 12 GiB available, node 1 has 3 GiB available".
std::string describe(const std::map<unsigned, std::uint64_t>& numa_nodes);

// For shared memory that nobody has touched. The binding is the file's, so it also holds for pages
// that another process is the first to write.
Status bind_to_numa_node(const Mapping& mapping, unsigned node);

}  // namespace tiffin::memory

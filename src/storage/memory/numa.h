// The host's NUMA nodes, and the calls that put memory on them.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "util/numa_node.h"
#include "util/shared_memory.h"

namespace tiffin::memory {

// For each NUMA node, the bytes that are free or that the kernel can reclaim.
using AvailableMemory = std::map<NumaNodeId, std::uint64_t>;

// A smaller arena is not divided, because it holds too little KV for its placement to matter.
inline constexpr std::uint64_t kMinDividedArenaBytes = 256 * kMiB;

// What the arena needs from the operating system. Tests implement it to pretend to have several
// NUMA nodes. Any thread may call it.
class NumaSystem {
 public:
  virtual ~NumaSystem() = default;

  // The nodes over which an arena of this size should be divided. None means that its placement
  // is left to the kernel. Fails if the process may not place memory.
  virtual Result<AvailableMemory> nodes_for(std::uint64_t arena_bytes) const = 0;
  // The node's CPUs on which the calling thread may run.
  virtual std::vector<unsigned> cpus_of(NumaNodeId node) const = 0;
  // Only the order of the results has a meaning.
  virtual int distance(NumaNodeId from, NumaNodeId to) const = 0;
  // Has the pages of untouched shared memory come from `node`, whichever process touches them
  // first. When that node is full, they come from another, so no process is killed for them.
  virtual Status prefer(std::span<std::byte> range, NumaNodeId node) const = 0;
  // The node that has the page, or kAnyNumaNode if the kernel does not say.
  virtual NumaNodeId node_of(std::byte* page) const = 0;
};

const NumaSystem& host_numa();

// Nodes without memory are left out, and a kernel without NUMA has none.
AvailableMemory measure_numa_nodes();

// Such as "node 0 has 12 GiB available, node 1 has 3 GiB available".
std::string describe(const AvailableMemory& numa_nodes);

// Like NumaSystem::prefer(), but no page ever comes from another node.
Status bind_to_numa_node(const Mapping& mapping, unsigned node);

}  // namespace tiffin::memory

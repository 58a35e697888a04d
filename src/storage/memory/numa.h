// Queries the host's NUMA nodes and places memory on them.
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

// The NUMA operations that the arena needs. Thread-safe. Tests simulate several NUMA nodes with it.
class NumaSystem {
 public:
  virtual ~NumaSystem() = default;

  // Returns the nodes over which to divide an arena of this size; an empty result leaves the
  // placement to the kernel. Fails if the process is not permitted to place memory.
  virtual Result<AvailableMemory> nodes_for(std::uint64_t arena_bytes) const = 0;
  // The node's CPUs on which the calling thread may run.
  virtual std::vector<unsigned> cpus_of(NumaNodeId node) const = 0;
  // Only the relative order of distances is meaningful.
  virtual int distance(NumaNodeId from, NumaNodeId to) const = 0;
  // Makes the untouched pages of this shared memory come from `node`, whichever process touches
  // them first. When that node is full they come from another, so no process is killed.
  virtual Status prefer(std::span<std::byte> range, NumaNodeId node) const = 0;
  // Returns the node that holds the page, or kAnyNumaNode if the kernel does not report it.
  virtual NumaNodeId node_of(std::byte* page) const = 0;
};

const NumaSystem& host_numa();

// Omits nodes without memory. The result is empty on a kernel without NUMA.
AvailableMemory measure_numa_nodes();

// Returns text such as "node 0 has 12 GiB available, node 1 has 3 GiB available".
std::string describe(const AvailableMemory& numa_nodes);

// Like NumaSystem::prefer(), but no page ever comes from another node.
Status bind_to_numa_node(const Mapping& mapping, unsigned node);

}  // namespace tiffin::memory

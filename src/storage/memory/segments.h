// Divides the arena into segments: consecutive ranges of it, each on one NUMA node.
#pragma once

#include <cstdint>
#include <vector>

#include "storage/memory/allocator.h"
#include "storage/memory/numa.h"

namespace tiffin::memory {

// NUMA nodes beyond this many get no segment.
inline constexpr std::size_t kMaxSegments = 64;

struct Segment {
  NumaNodeId numa_node = kAnyNumaNode;  // Only an arena's sole segment can have no node.
  std::uint64_t offset = 0;             // A multiple of kHugePageBytes.
  std::uint64_t size = 0;
  std::vector<SegmentId> fallbacks;  // All other segments, the nearest first.
};

// Sorted by offset, contiguous, and never empty. A SegmentId is an index into it.
using Segments = std::vector<Segment>;

Segments one_segment(std::uint64_t arena_bytes, NumaNodeId numa_node = kAnyNumaNode);

// Gives each NUMA node an equal share, as far as it has the memory, and sets the memory policy of
// each range. `arena` must be untouched. After a failure it is still usable as one segment.
Result<Segments> place_segments(std::span<std::byte> arena, const NumaSystem& numa);

// The offsets at which one segment ends and the next starts.
std::vector<std::uint64_t> boundaries_of(const Segments& segments);

}  // namespace tiffin::memory

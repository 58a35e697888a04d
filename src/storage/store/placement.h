// Chooses where in the arena a value goes: in which segment, and where within a hole.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "storage/memory/allocator.h"
#include "storage/memory/segments.h"

namespace tiffin::store {

struct SegmentUsage {
  NumaNodeId numa_node = kAnyNumaNode;
  std::uint64_t capacity_bytes = 0;
  std::uint64_t used_bytes = 0;
};

// Each call is at most linear in the number of segments. Sizes are footprints.
class Placement {
 public:
  // `allocator` must have the boundaries of `segments`.
  Placement(memory::Allocator& allocator, memory::Segments segments)
      : allocator_(allocator), segments_(std::move(segments)) {}

  std::size_t segment_count() const { return segments_.size(); }
  // `numa_node` may be any number, since it comes from a client.
  std::optional<memory::SegmentId> segment_on(NumaNodeId numa_node) const;

  // A hole in the segment on `preferred`, or else in the nearest segment that has one, or else
  // across a boundary. Returns kNoExtent if there is none.
  memory::ExtentId find_hole(std::uint64_t size, NumaNodeId preferred) const;
  // Allocates `size` from a hole that is large enough, as near to `preferred` as the hole allows.
  memory::ExtentId allocate(memory::ExtentId hole, std::uint64_t size, NumaNodeId preferred);

  // From now on, page-aligns large values where possible, so that O_DIRECT needs no bounce buffer.
  void align_for_direct_io() { aligning_ = true; }

  // The bytes allocated on and off their preferred NUMA node. Values without a preference, and
  // arenas whose placement is unknown, are not counted.
  std::uint64_t local_bytes() const { return local_bytes_; }
  std::uint64_t remote_bytes() const { return remote_bytes_; }
  std::vector<SegmentUsage> usage() const;

 private:
  memory::SegmentId first_choice(NumaNodeId preferred) const;
  memory::Range choose_part(memory::ExtentId hole, std::uint64_t size, NumaNodeId preferred) const;
  void count(memory::ExtentId extent, NumaNodeId preferred);

  memory::Allocator& allocator_;
  memory::Segments segments_;
  bool aligning_ = false;
  std::uint64_t local_bytes_ = 0;
  std::uint64_t remote_bytes_ = 0;
};

}  // namespace tiffin::store

#include "storage/store/placement.h"

#include "storage/disk/format.h"

namespace tiffin::store {

using memory::ExtentId;
using memory::kNoExtent;
using memory::SegmentId;

std::optional<SegmentId> Placement::segment_on(NumaNodeId numa_node) const {
  for (SegmentId id = 0; id < segments_.size(); ++id) {
    if (segments_[id].numa_node == numa_node) return id;
  }
  return std::nullopt;
}

ExtentId Placement::find_hole(std::uint64_t size, NumaNodeId preferred) const {
  if (segments_.size() > 1) {
    const SegmentId first = first_choice(preferred);
    if (const ExtentId hole = allocator_.find_hole_in(first, size); hole != kNoExtent) return hole;
    for (const SegmentId id : segments_[first].fallbacks) {
      if (const ExtentId hole = allocator_.find_hole_in(id, size); hole != kNoExtent) return hole;
    }
  }
  return allocator_.find_hole(size);
}

ExtentId Placement::allocate(ExtentId hole, std::uint64_t size, NumaNodeId preferred) {
  using disk::kPageBytes;
  constexpr std::uint64_t kAlignFromBytes = 4 * kPageBytes;
  const memory::Range part = choose_part(hole, size, preferred);
  const std::uint64_t aligned = round_up(part.begin, kPageBytes);
  const bool align = aligning_ && size >= kAlignFromBytes && aligned + size <= part.end;
  const ExtentId extent = allocator_.allocate_at(hole, align ? aligned : part.begin, size);
  count(extent, preferred);
  return extent;
}

std::vector<SegmentUsage> Placement::usage() const {
  std::vector<SegmentUsage> usage;
  for (SegmentId id = 0; id < segments_.size(); ++id) {
    const std::uint64_t capacity = allocator_.range_of(id).size();
    usage.push_back({segments_[id].numa_node, capacity, capacity - allocator_.free_bytes_in(id)});
  }
  return usage;
}

// A value without a usable preference goes to the emptiest segment, so that such values do not fill
// the memory that is local to one NUMA node's GPUs.
SegmentId Placement::first_choice(NumaNodeId preferred) const {
  if (const std::optional<SegmentId> local = segment_on(preferred)) return *local;
  SegmentId emptiest = 0;
  for (SegmentId id = 1; id < segments_.size(); ++id) {
    if (allocator_.free_bytes_in(id) > allocator_.free_bytes_in(emptiest)) emptiest = id;
  }
  return emptiest;
}

// A hole may lie in several segments.
memory::Range Placement::choose_part(ExtentId hole, std::uint64_t size,
                                     NumaNodeId preferred) const {
  if (segments_.size() > 1) {
    const SegmentId first = first_choice(preferred);
    if (const auto part = allocator_.part_in(first, hole); part.size() >= size) return part;
    for (const SegmentId id : segments_[first].fallbacks) {
      if (const auto part = allocator_.part_in(id, hole); part.size() >= size) return part;
    }
  }
  return allocator_[hole].range();
}

void Placement::count(ExtentId extent, NumaNodeId preferred) {
  if (preferred == kAnyNumaNode || segments_[0].numa_node == kAnyNumaNode) return;
  const std::optional<SegmentId> local = segment_on(preferred);
  const std::uint64_t local_part = local ? allocator_.part_in(*local, extent).size() : 0;
  local_bytes_ += local_part;
  remote_bytes_ += allocator_[extent].size - local_part;
}

}  // namespace tiffin::store

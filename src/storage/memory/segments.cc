#include "storage/memory/segments.h"

#include <algorithm>
#include <numeric>

namespace tiffin::memory {
namespace {

// The fraction of each NUMA node's available memory that the arena takes at most, unless it would
// not fit otherwise. The rest is left for the inference engines on that node.
constexpr double kDefaultMaxShare = 0.875;

// Returns the number of huge pages for each node. Together they cover the arena.
//
// The shares are equal where they can be, because each node usually has as many GPUs as the others.
std::map<NumaNodeId, std::uint64_t> divide_among_nodes(std::uint64_t arena_bytes,
                                                       const AvailableMemory& available) {
  std::vector<std::pair<NumaNodeId, std::uint64_t>> nodes(available.begin(), available.end());
  nodes.resize(std::min(nodes.size(), kMaxSegments));
  // What a small node cannot hold goes to the larger ones after it.
  std::ranges::stable_sort(nodes, {}, [](const auto& node) { return node.second; });
  double total = 1;  // Not 0, because it is a divisor.
  for (const auto& [node, bytes] : nodes) total += static_cast<double>(bytes);
  const double max_share = std::max(kDefaultMaxShare, static_cast<double>(arena_bytes) / total);

  std::map<NumaNodeId, std::uint64_t> shares;
  std::uint64_t pages_left = divide_up(arena_bytes, kHugePageBytes);
  std::size_t nodes_left = nodes.size();
  for (const auto& [node, bytes] : nodes) {
    const auto limit = static_cast<std::uint64_t>(static_cast<double>(bytes) * max_share);
    const std::uint64_t pages =
        nodes_left == 1 ? pages_left : std::min(pages_left / nodes_left, limit / kHugePageBytes);
    if (pages > 0) shares[node] = pages;
    pages_left -= pages;
    --nodes_left;
  }
  return shares;
}

void order_fallbacks(Segments& segments, const NumaSystem& numa) {
  for (SegmentId id = 0; id < segments.size(); ++id) {
    Segment& segment = segments[id];
    segment.fallbacks.resize(segments.size());
    std::iota(segment.fallbacks.begin(), segment.fallbacks.end(), SegmentId{0});
    std::erase(segment.fallbacks, id);
    std::ranges::stable_sort(segment.fallbacks, {}, [&](SegmentId other) {
      return numa.distance(segment.numa_node, segments[other].numa_node);
    });
  }
}

}  // namespace

Segments one_segment(std::uint64_t arena_bytes, NumaNodeId numa_node) {
  return {{.numa_node = numa_node, .size = arena_bytes}};
}

Result<Segments> place_segments(std::span<std::byte> arena, const NumaSystem& numa) {
  TIFFIN_LET(available, numa.nodes_for(arena.size()));
  if (available.empty()) return one_segment(arena.size());
  if (available.size() == 1) return one_segment(arena.size(), available.begin()->first);

  Segments segments;
  std::uint64_t offset = 0;
  for (const auto& [node, pages] : divide_among_nodes(arena.size(), available)) {
    const std::uint64_t size = std::min(pages * kHugePageBytes, arena.size() - offset);
    TIFFIN_TRY(numa.prefer(arena.subspan(offset, size), node));
    segments.push_back({.numa_node = node, .offset = offset, .size = size});
    offset += size;
  }
  // The allocator cannot use a last segment that is smaller than its unit.
  if (segments.size() > 1 && segments.back().size < kGranuleBytes) {
    segments.pop_back();
    segments.back().size = arena.size() - segments.back().offset;
  }
  order_fallbacks(segments, numa);
  return segments;
}

std::vector<std::uint64_t> boundaries_of(const Segments& segments) {
  std::vector<std::uint64_t> boundaries;
  for (SegmentId id = 1; id < segments.size(); ++id) boundaries.push_back(segments[id].offset);
  return boundaries;
}

}  // namespace tiffin::memory

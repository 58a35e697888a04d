#include "storage/memory/allocator.h"

#include <algorithm>
#include <bit>

namespace tiffin::memory {
namespace {

constexpr std::uint64_t kSizeMask = ~std::uint64_t{0} >> 1U;

}  // namespace

Allocator::Allocator(std::uint64_t capacity, std::span<const std::uint64_t> boundaries)
    : capacity_(capacity - (capacity % kGranuleBytes)),
      lowest_(extents_.add({})),
      segments_(boundaries.size() + 1) {
  for (SegmentId id = 0; id < boundaries.size(); ++id) {
    segments_[id].range.end = boundaries[id];
    segments_[id + 1].range.begin = boundaries[id];
  }
  segments_.back().range.end = capacity_;
  extents_[lowest_].size = capacity_ & kSizeMask;
  add_to_free_list(lowest_);
}

SegmentId Allocator::segment_at(std::uint64_t offset) const {
  SegmentId id = 0;
  while (offset >= segments_[id].range.end && id + 1 < segments_.size()) ++id;
  return id;
}

Range Allocator::part_in(SegmentId segment, ExtentId id) const {
  const Range whole = extents_[id].range();
  const Range limits = segments_[segment].range;
  return {std::clamp(whole.begin, limits.begin, limits.end),
          std::clamp(whole.end, limits.begin, limits.end)};
}

unsigned Allocator::class_of(std::uint64_t size) {
  static_assert(kGranuleBytes >= 1U << kStepBits);
  const auto power = static_cast<unsigned>(std::bit_width(size)) - 1;
  const auto step = static_cast<unsigned>(size >> (power - kStepBits)) - (1U << kStepBits);
  return (power << kStepBits) + step;
}

unsigned Allocator::SegmentHoles::first_class_from(unsigned size_class) const {
  for (; size_class < kClasses; size_class = (size_class | 63U) + 1) {
    const std::uint64_t later = classes_with_holes[size_class / 64] >> (size_class % 64);
    if (later != 0) return size_class + static_cast<unsigned>(std::countr_zero(later));
  }
  return kClasses;
}

ExtentId Allocator::SegmentHoles::first_of_largest_class() const {
  for (std::size_t word = classes_with_holes.size(); word-- > 0;) {
    const std::uint64_t classes = classes_with_holes[word];
    if (classes != 0) {
      return first_of_class[(word * 64) + static_cast<std::size_t>(std::bit_width(classes)) - 1];
    }
  }
  return kNoExtent;
}

ExtentId Allocator::find_in_free_lists(const SegmentHoles& segment, std::uint64_t size,
                                       ExtentId except) const {
  // A hole in the size's own class may be too small. The newest few are tried anyway, because a
  // freed value of the same size leaves its hole in that class.
  constexpr unsigned kTriesPerClass = 8;
  for (unsigned size_class = segment.first_class_from(class_of(size)); size_class < kClasses;
       size_class = segment.first_class_from(size_class + 1)) {
    ExtentId hole = segment.first_of_class[size_class];
    for (unsigned tries = 0; hole != kNoExtent && tries < kTriesPerClass; ++tries) {
      if (hole != except && extents_[hole].size >= size) return hole;
      hole = extents_[hole].next_hole;
    }
  }
  return kNoExtent;
}

ExtentId Allocator::find_hole(std::uint64_t size, ExtentId except) const {
  for (const SegmentHoles& segment : segments_) {
    const ExtentId listed = find_in_free_lists(segment, size, except);
    if (listed != kNoExtent) return listed;
    const ExtentId across = segment.hole_across_end;
    if (across != kNoExtent && across != except && extents_[across].size >= size) return across;
  }
  return kNoExtent;
}

ExtentId Allocator::find_hole_in(SegmentId segment, std::uint64_t size, ExtentId except) const {
  const ExtentId listed = find_in_free_lists(segments_[segment], size, except);
  if (listed != kNoExtent) return listed;
  const ExtentId across_start = segment > 0 ? segments_[segment - 1].hole_across_end : kNoExtent;
  for (const ExtentId hole : {across_start, segments_[segment].hole_across_end}) {
    if (hole != kNoExtent && hole != except && part_in(segment, hole).size() >= size) return hole;
  }
  return kNoExtent;
}

ExtentId Allocator::large_hole() const {
  ExtentId largest = kNoExtent;
  for (const SegmentHoles& segment : segments_) {
    for (const ExtentId hole : {segment.first_of_largest_class(), segment.hole_across_end}) {
      if (hole == kNoExtent) continue;
      if (largest == kNoExtent || extents_[hole].size > extents_[largest].size) largest = hole;
    }
  }
  return largest;
}

[[gnu::flatten]] void Allocator::allocate(ExtentId hole, std::uint64_t size) {
  if (allocate_within_class(hole, size)) return;
  remove_from_free_list(hole);
  Extent& allocated = extents_[hole];
  if (allocated.size == size) return;
  const ExtentId rest = extents_.add({});
  extents_[rest].offset = allocated.offset + size;
  extents_[rest].size = (allocated.size - size) & kSizeMask;
  allocated.size = size & kSizeMask;
  link_neighbours(rest, allocated.above);
  link_neighbours(hole, rest);
  add_to_free_list(rest);
}

// A small part of a large hole leaves the rest in the same class. If the hole is the first of its
// free list, the rest then only takes its place there.
bool Allocator::allocate_within_class(ExtentId id, std::uint64_t size) {
  const Extent hole = extents_[id];
  if (hole.size == size) return false;
  SegmentHoles& segment = segments_[segment_at(hole.offset)];
  const unsigned size_class = class_of(hole.size);
  if (segment.first_of_class[size_class] != id || class_of(hole.size - size) != size_class)
    return false;
  const ExtentId rest = extents_.add({});
  Extent& remainder = extents_[rest];
  remainder.offset = hole.offset + size;
  remainder.size = (hole.size - size) & kSizeMask;
  remainder.is_hole = true;
  remainder.next_hole = hole.next_hole;
  link_neighbours(rest, hole.above);
  link_neighbours(id, rest);
  if (hole.next_hole != kNoExtent) extents_[hole.next_hole].previous_hole = rest;
  segment.first_of_class[size_class] = rest;
  Extent& allocated = extents_[id];
  allocated.size = size & kSizeMask;
  allocated.is_hole = false;
  segment.free_bytes -= size;
  free_bytes_ -= size;
  return true;
}

ExtentId Allocator::allocate_at(ExtentId hole, std::uint64_t offset, std::uint64_t size) {
  const std::uint64_t lead = offset - extents_[hole].offset;
  if (lead == 0) {
    allocate(hole, size);
    return hole;
  }
  allocate(hole, lead);
  const ExtentId allocated = extents_[hole].above;
  allocate(allocated, size);
  release(hole);
  return allocated;
}

ExtentId Allocator::release(ExtentId id) {
  const ExtentId above = extents_[id].above;
  if (above != kNoExtent && extents_[above].is_hole) {
    remove_from_free_list(above);
    merge_with_above(id);
  }
  const ExtentId below = extents_[id].below;
  if (below != kNoExtent && extents_[below].is_hole) {
    remove_from_free_list(below);
    merge_with_above(below);
    id = below;
  }
  add_to_free_list(id);
  return id;
}

ExtentId Allocator::slide_down(ExtentId id) {
  Extent& moved = extents_[id];
  const ExtentId hole = moved.below;
  remove_from_free_list(hole);
  moved.offset = extents_[hole].offset;
  extents_[hole].offset += moved.size;
  link_neighbours(extents_[hole].below, id);
  link_neighbours(hole, moved.above);
  link_neighbours(id, hole);
  return release(hole);
}

void Allocator::add_to_free_list(ExtentId id) {
  Extent& hole = extents_[id];
  hole.is_hole = true;
  free_bytes_ += hole.size;
  SegmentHoles& segment = segments_[segment_at(hole.offset)];
  if (hole.range().end > segment.range.end) return set_crossing(id, true);

  const unsigned size_class = class_of(hole.size);
  hole.previous_hole = kNoExtent;
  hole.next_hole = segment.first_of_class[size_class];
  if (hole.next_hole != kNoExtent) extents_[hole.next_hole].previous_hole = id;
  segment.first_of_class[size_class] = id;
  segment.classes_with_holes[size_class / 64] |= std::uint64_t{1} << (size_class % 64);
  segment.free_bytes += hole.size;
}

void Allocator::remove_from_free_list(ExtentId id) {
  Extent& hole = extents_[id];
  const ExtentId previous = hole.previous_hole;
  hole.is_hole = false;
  hole.owner = 0;
  free_bytes_ -= hole.size;
  SegmentHoles& segment = segments_[segment_at(hole.offset)];
  if (hole.range().end > segment.range.end) return set_crossing(id, false);

  const unsigned size_class = class_of(hole.size);
  if (hole.next_hole != kNoExtent) extents_[hole.next_hole].previous_hole = previous;
  if (previous != kNoExtent) {
    extents_[previous].next_hole = hole.next_hole;
  } else {
    segment.first_of_class[size_class] = hole.next_hole;
  }
  if (segment.first_of_class[size_class] == kNoExtent) {
    segment.classes_with_holes[size_class / 64] &= ~(std::uint64_t{1} << (size_class % 64));
  }
  segment.free_bytes -= hole.size;
}

// Adds a hole that crosses a boundary to each segment that it touches, or removes it from them.
void Allocator::set_crossing(ExtentId id, bool is_hole) {
  const Range whole = extents_[id].range();
  for (SegmentId at = segment_at(whole.begin);; ++at) {
    SegmentHoles& segment = segments_[at];
    const std::uint64_t bytes = part_in(at, id).size();
    segment.free_bytes = is_hole ? segment.free_bytes + bytes : segment.free_bytes - bytes;
    if (whole.end <= segment.range.end) return;
    segment.hole_across_end = is_hole ? id : kNoExtent;
  }
}

void Allocator::link_neighbours(ExtentId below, ExtentId above) {
  if (below != kNoExtent) {
    extents_[below].above = above;
  } else {
    lowest_ = above;
  }
  if (above != kNoExtent) extents_[above].below = below;
}

void Allocator::merge_with_above(ExtentId id) {
  const ExtentId above = extents_[id].above;
  extents_[id].size = (extents_[id].size + extents_[above].size) & kSizeMask;
  link_neighbours(id, extents_[above].above);
  std::ranges::replace(bookmarks_, above, id);
  extents_.erase(above);
}

}  // namespace tiffin::memory

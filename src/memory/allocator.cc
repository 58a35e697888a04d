#include "memory/allocator.h"

#include <bit>

namespace tiffin::memory {
namespace {

constexpr std::uint64_t kSizeMask = ~std::uint64_t{0} >> 1U;

}  // namespace

Allocator::Allocator(std::uint64_t capacity)
    : capacity_(capacity - (capacity % kGranuleBytes)), lowest_(extents_.add({})) {
  extents_[lowest_].size = capacity_ & kSizeMask;
  list_hole(lowest_);
}

unsigned Allocator::class_of(std::uint64_t size) {
  static_assert(kGranuleBytes >= 1U << kStepBits);
  const auto power = static_cast<unsigned>(std::bit_width(size)) - 1;
  const auto step = static_cast<unsigned>(size >> (power - kStepBits)) - (1U << kStepBits);
  return (power << kStepBits) + step;
}

unsigned Allocator::first_class_from(unsigned size_class) const {
  for (; size_class < kClasses; size_class = (size_class | 63U) + 1) {
    const std::uint64_t later = classes_with_holes_[size_class / 64] >> (size_class % 64);
    if (later != 0) return size_class + static_cast<unsigned>(std::countr_zero(later));
  }
  return kClasses;
}

ExtentId Allocator::find_hole(std::uint64_t size, ExtentId except) const {
  // In the size's own class a hole may be too small. The newest few are tried all the same,
  // because that is where a value of equal size leaves its hole.
  constexpr unsigned kTriesPerClass = 8;
  for (unsigned size_class = first_class_from(class_of(size)); size_class < kClasses;
       size_class = first_class_from(size_class + 1)) {
    ExtentId hole = holes_[size_class];
    for (unsigned tries = 0; hole != kNoExtent && tries < kTriesPerClass; ++tries) {
      if (hole != except && extents_[hole].size >= size) return hole;
      hole = extents_[hole].next_hole;
    }
  }
  return kNoExtent;
}

ExtentId Allocator::large_hole() const {
  for (std::size_t word = classes_with_holes_.size(); word-- > 0;) {
    const std::uint64_t classes = classes_with_holes_[word];
    if (classes != 0) {
      return holes_[(word * 64) + static_cast<std::size_t>(std::bit_width(classes)) - 1];
    }
  }
  return kNoExtent;
}

void Allocator::take(ExtentId hole, std::uint64_t size) {
  unlist_hole(hole);
  Extent& taken = extents_[hole];
  if (taken.size == size) return;
  const ExtentId rest = extents_.add({});
  extents_[rest].offset = taken.offset + size;
  extents_[rest].size = (taken.size - size) & kSizeMask;
  taken.size = size & kSizeMask;
  join(rest, taken.above);
  join(hole, rest);
  list_hole(rest);
}

ExtentId Allocator::take_at(ExtentId hole, std::uint64_t offset, std::uint64_t size) {
  const std::uint64_t lead = offset - extents_[hole].offset;
  if (lead == 0) {
    take(hole, size);
    return hole;
  }
  take(hole, lead);
  const ExtentId taken = extents_[hole].above;
  take(taken, size);
  release(hole);
  return taken;
}

ExtentId Allocator::release(ExtentId id) {
  const ExtentId above = extents_[id].above;
  if (above != kNoExtent && extents_[above].is_hole) {
    unlist_hole(above);
    absorb_above(id);
  }
  const ExtentId below = extents_[id].below;
  if (below != kNoExtent && extents_[below].is_hole) {
    unlist_hole(below);
    absorb_above(below);
    id = below;
  }
  list_hole(id);
  return id;
}

ExtentId Allocator::slide_down(ExtentId id) {
  Extent& moved = extents_[id];
  const ExtentId hole = moved.below;
  unlist_hole(hole);
  moved.offset = extents_[hole].offset;
  extents_[hole].offset += moved.size;
  join(extents_[hole].below, id);
  join(hole, moved.above);
  join(id, hole);
  return release(hole);
}

void Allocator::list_hole(ExtentId id) {
  Extent& hole = extents_[id];
  const unsigned size_class = class_of(hole.size);
  hole.is_hole = true;
  hole.previous_hole = kNoExtent;
  hole.next_hole = holes_[size_class];
  if (hole.next_hole != kNoExtent) extents_[hole.next_hole].previous_hole = id;
  holes_[size_class] = id;
  classes_with_holes_[size_class / 64] |= std::uint64_t{1} << (size_class % 64);
  free_bytes_ += hole.size;
}

void Allocator::unlist_hole(ExtentId id) {
  Extent& hole = extents_[id];
  const unsigned size_class = class_of(hole.size);
  if (hole.next_hole != kNoExtent) extents_[hole.next_hole].previous_hole = hole.previous_hole;
  if (hole.previous_hole != kNoExtent) {
    extents_[hole.previous_hole].next_hole = hole.next_hole;
  } else {
    holes_[size_class] = hole.next_hole;
  }
  if (holes_[size_class] == kNoExtent) {
    classes_with_holes_[size_class / 64] &= ~(std::uint64_t{1} << (size_class % 64));
  }
  hole.is_hole = false;
  hole.owner = 0;
  free_bytes_ -= hole.size;
}

void Allocator::join(ExtentId below, ExtentId above) {
  if (below != kNoExtent) {
    extents_[below].above = above;
  } else {
    lowest_ = above;
  }
  if (above != kNoExtent) extents_[above].below = below;
}

void Allocator::absorb_above(ExtentId id) {
  const ExtentId above = extents_[id].above;
  extents_[id].size = (extents_[id].size + extents_[above].size) & kSizeMask;
  join(id, extents_[above].above);
  extents_.erase(above);
}

}  // namespace tiffin::memory

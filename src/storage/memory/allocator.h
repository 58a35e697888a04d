// A constant-time extent allocator (two-level segregated fit, TLSF) for the arena and the drives.
//
// Its metadata is outside the arena, because clients can write to the arena. A free extent is
// called a hole, and adjacent holes are always merged.
//
// Each segment of the arena has its own free lists. Holes and extents may cross the boundaries
// between segments, so the largest value that fits is the same as with one segment.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "util/chunked_array.h"
#include "util/sizes.h"

namespace tiffin::memory {

using ExtentId = std::uint32_t;
inline constexpr ExtentId kNoExtent = 0;

using SegmentId = std::uint32_t;

struct Range {
  std::uint64_t size() const { return end - begin; }

  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

struct Extent {
  Range range() const { return {offset, offset + size}; }

  std::uint64_t offset = 0;
  std::uint64_t size : 63 = 0;
  bool is_hole : 1 = false;
  ExtentId below = kNoExtent;  // The neighbours by address.
  ExtentId above = kNoExtent;
  union {
    std::uint32_t owner = 0;  // While allocated: any value that the caller sets.
    ExtentId previous_hole;
  };
  ExtentId next_hole = kNoExtent;
};

class Allocator {
 public:
  // `boundaries` are the offsets between segments: ascending multiples of kGranuleBytes.
  explicit Allocator(std::uint64_t capacity, std::span<const std::uint64_t> boundaries = {});

  std::uint64_t capacity() const { return capacity_; }
  std::uint64_t free_bytes() const { return free_bytes_; }
  const Extent& operator[](ExtentId id) const { return extents_[id]; }
  ExtentId lowest() const { return lowest_; }
  // Places from which a walk over the extents can resume after others have allocated and released.
  // If a marked extent is merged into the one below, its bookmark moves there.
  std::array<ExtentId, 2>& bookmarks() { return bookmarks_; }

  SegmentId segment_at(std::uint64_t offset) const;
  Range range_of(SegmentId segment) const { return segments_[segment].range; }
  std::uint64_t free_bytes_in(SegmentId segment) const { return segments_[segment].free_bytes; }
  // The part of an extent or a hole that lies in the segment. It may be empty.
  Range part_in(SegmentId segment, ExtentId id) const;

  // Returns a hole of at least `size` other than `except`, or kNoExtent. All sizes passed to the
  // allocator are footprints, that is, already rounded up to its granule.
  ExtentId find_hole(std::uint64_t size, ExtentId except = kNoExtent) const;
  // The same, for a hole of which at least `size` lies in the segment.
  ExtentId find_hole_in(SegmentId segment, std::uint64_t size, ExtentId except = kNoExtent) const;
  // Returns a hole of the largest size class, or kNoExtent.
  ExtentId large_hole() const;

  // Allocates the start of the hole. The new extent has the hole's id.
  void allocate(ExtentId hole, std::uint64_t size);
  // Allocates a range within the hole, and returns the new extent's id.
  ExtentId allocate_at(ExtentId hole, std::uint64_t offset, std::uint64_t size);
  void set_owner(ExtentId id, std::uint32_t owner) { extents_[id].owner = owner; }
  // Frees the extent, and returns the hole that now contains it.
  ExtentId release(ExtentId id);
  // Swaps an extent with the hole below it, and returns the hole that is now above it.
  ExtentId slide_down(ExtentId id);

 private:
  static constexpr unsigned kStepBits = 5;  // 32 size classes for each power of two.
  static constexpr unsigned kClasses = 64 << kStepBits;

  // A hole is either in the free lists of the one segment that contains it, or it is the
  // `hole_across_end` of each segment whose end it crosses.
  struct SegmentHoles {
    unsigned first_class_from(unsigned size_class) const;
    ExtentId first_of_largest_class() const;

    Range range;
    std::uint64_t free_bytes = 0;
    ExtentId hole_across_end = kNoExtent;
    std::array<std::uint64_t, kClasses / 64> classes_with_holes{};
    std::array<ExtentId, kClasses> first_of_class{};
  };

  static unsigned class_of(std::uint64_t size);
  ExtentId find_in_free_lists(const SegmentHoles& segment, std::uint64_t size,
                              ExtentId except) const;
  bool allocate_within_class(ExtentId id, std::uint64_t size);
  void set_crossing(ExtentId id, bool is_hole);
  void add_to_free_list(ExtentId id);
  void remove_from_free_list(ExtentId id);
  void link_neighbours(ExtentId below, ExtentId above);
  void merge_with_above(ExtentId id);

  std::uint64_t capacity_;
  std::uint64_t free_bytes_ = 0;
  Slab<Extent> extents_;
  ExtentId lowest_;
  std::array<ExtentId, 2> bookmarks_{};
  std::vector<SegmentHoles> segments_;
};

}  // namespace tiffin::memory

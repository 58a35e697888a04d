// Divides the arena into extents, in constant time: a two-level segregated fit.
//
// Its records lie outside the arena, which clients can write. Two holes are never adjacent.
#pragma once

#include <array>
#include <cstdint>

#include "base/chunked_array.h"
#include "base/sizes.h"

namespace tiffin::memory {

using ExtentId = std::uint32_t;
inline constexpr ExtentId kNoExtent = 0;

struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t size : 63 = 0;
  bool is_hole : 1 = false;
  ExtentId below = kNoExtent;  // The neighbours by address.
  ExtentId above = kNoExtent;
  union {
    std::uint32_t owner = 0;  // If in use: the caller's name for it.
    ExtentId previous_hole;
  };
  ExtentId next_hole = kNoExtent;
};

class Allocator {
 public:
  explicit Allocator(std::uint64_t capacity);

  std::uint64_t capacity() const { return capacity_; }
  std::uint64_t free_bytes() const { return free_bytes_; }
  const Extent& operator[](ExtentId id) const { return extents_[id]; }
  ExtentId lowest() const { return lowest_; }

  // A hole of at least `size` other than `except`, or kNoExtent. Sizes are footprints.
  ExtentId find_hole(std::uint64_t size, ExtentId except = kNoExtent) const;
  // One of the largest holes, or kNoExtent.
  ExtentId large_hole() const;

  // Takes the start of the hole, which keeps its id and is now in use.
  void take(ExtentId hole, std::uint64_t size);
  // Takes a part of the hole, and returns its id.
  ExtentId take_at(ExtentId hole, std::uint64_t offset, std::uint64_t size);
  void set_owner(ExtentId id, std::uint32_t owner) { extents_[id].owner = owner; }
  // Returns the hole that the extent has become part of.
  ExtentId release(ExtentId id);
  // Swaps an extent with the hole below it, and returns the hole that is now above it.
  ExtentId slide_down(ExtentId id);

 private:
  static constexpr unsigned kStepBits = 5;  // 32 size classes for each power of two.
  static constexpr unsigned kClasses = 64 << kStepBits;

  static unsigned class_of(std::uint64_t size);
  unsigned first_class_from(unsigned size_class) const;
  void list_hole(ExtentId id);
  void unlist_hole(ExtentId id);
  void join(ExtentId below, ExtentId above);
  void absorb_above(ExtentId id);

  std::uint64_t capacity_;
  std::uint64_t free_bytes_ = 0;
  Slab<Extent> extents_;
  ExtentId lowest_;
  std::array<ExtentId, kClasses> holes_{};
  std::array<std::uint64_t, kClasses / 64> classes_with_holes_{};
};

}  // namespace tiffin::memory

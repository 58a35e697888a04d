// Iterates over the bytes of a list of strided regions, in parts of any size.
#pragma once

#include <algorithm>
#include <span>

#include "tiffin/types.h"

namespace tiffin::kernels {

// A region with null data yields parts with null data, which can stand for bytes to skip.
template <class Byte>
class RegionCursor {
 public:
  RegionCursor() = default;
  explicit RegionCursor(std::span<const BasicRegion<Byte>> regions) : remaining_(regions) {}

  // Returns the next 1 to `max_bytes` bytes. The list must have some left.
  BasicRegion<Byte> next(std::size_t max_bytes) {
    for (; offset_ == remaining_[0].size(); offset_ = 0) remaining_ = remaining_.subspan(1);
    BasicRegion<Byte> part = remaining_[0];
    const std::size_t run = offset_ / part.run_bytes;
    const std::size_t within_run = offset_ % part.run_bytes;
    if (part.data != nullptr)
      part.data += (static_cast<std::ptrdiff_t>(run) * part.stride) +
                   static_cast<std::ptrdiff_t>(within_run);
    if (within_run == 0 && part.run_bytes <= max_bytes) {
      part.runs = std::min(part.runs - run, max_bytes / part.run_bytes);
    } else {
      part.runs = 1;
      part.run_bytes = std::min(part.run_bytes - within_run, max_bytes);
    }
    offset_ += part.size();
    return part;
  }

 private:
  std::span<const BasicRegion<Byte>> remaining_;
  std::size_t offset_ = 0;  // Within the first region.
};

}  // namespace tiffin::kernels

// Converts the shape and strides of a tensor to the regions that a copy plan takes.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "tiffin/types.h"

namespace tiffin::kernels {

// Describes a tensor's bytes in row-major order, with as few regions as possible.
class StridedShape {
 public:
  StridedShape(std::span<const Axis> axes, std::size_t element_bytes);

  // Calls `visit` with each region of the tensor whose first element is at `data`.
  template <class Byte, class Visitor>
  void for_each_region(Byte* data, Visitor&& visit) const {
    for (const std::ptrdiff_t start : starts_)
      visit(BasicRegion<Byte>{data + start, run_bytes_, rows_.length, rows_.stride});
  }

  template <class Byte>
  void append_regions(Byte* data, std::vector<BasicRegion<Byte>>& regions) const {
    for_each_region(data, [&](const BasicRegion<Byte>& region) { regions.push_back(region); });
  }

 private:
  std::size_t run_bytes_;
  Axis rows_{1, 0};
  std::vector<std::ptrdiff_t> starts_;
};

// True if two elements may share memory, as in a broadcast tensor. Such a tensor cannot be filled.
bool may_overlap(std::span<const Axis> axes, std::size_t element_bytes);

}  // namespace tiffin::kernels

#include "util/kernels/strided.h"

#include <algorithm>
#include <cstdlib>
#include <ranges>

namespace tiffin::kernels {

StridedShape::StridedShape(std::span<const Axis> axes, std::size_t element_bytes)
    : run_bytes_(element_bytes) {
  std::vector<Axis> merged;  // Innermost first.
  for (const Axis& axis : axes | std::views::reverse) {
    if (axis.length == 0) return;
    if (axis.length == 1) continue;
    if (merged.empty() && axis.stride == static_cast<std::ptrdiff_t>(run_bytes_)) {
      run_bytes_ *= axis.length;
    } else if (!merged.empty() && axis.stride == merged.back().stride * static_cast<std::ptrdiff_t>(
                                                                            merged.back().length)) {
      merged.back().length *= axis.length;
    } else {
      merged.push_back(axis);
    }
  }
  if (element_bytes == 0) return;

  starts_.push_back(0);
  if (merged.empty()) return;
  rows_ = merged.front();
  for (const Axis& axis : std::span(merged).subspan(1)) {
    const std::size_t inner = starts_.size();
    for (std::size_t next = inner; next < inner * axis.length; ++next) {
      starts_.push_back(starts_[next - inner] + axis.stride);
    }
  }
}

bool may_overlap(std::span<const Axis> axes, std::size_t element_bytes) {
  std::vector<Axis> by_stride(axes.begin(), axes.end());
  if (std::ranges::any_of(axes, [](const Axis& axis) { return axis.length == 0; })) return false;
  std::ranges::sort(by_stride, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  std::size_t extent = element_bytes;
  for (const Axis& axis : by_stride) {
    const auto step = static_cast<std::size_t>(std::abs(axis.stride));
    if (axis.length > 1 && step < extent) return true;
    extent += step * (axis.length - 1);
  }
  return false;
}

}  // namespace tiffin::kernels

// The unit of a copy plan. GPU kernels read this struct too, so it must stay plain data.
#pragma once

#include <cstddef>

namespace tiffin::kernels {

// Copies `runs` contiguous ranges of `run_bytes` each. Source and target do not overlap.
struct Copy {
  std::byte* target;
  const std::byte* source;
  std::size_t run_bytes;
  std::size_t runs;
  std::ptrdiff_t target_stride;
  std::ptrdiff_t source_stride;
};

}  // namespace tiffin::kernels

// The unit of a copy plan. GPU kernels read it too, so it stays plain data.
#pragma once

#include <cstddef>

namespace tiffin::kernels {

// Copies `runs` stretches of `run_bytes`. Source and target do not overlap.
struct Copy {
  std::byte* target;
  const std::byte* source;
  std::size_t run_bytes;
  std::size_t runs;
  std::ptrdiff_t target_stride;
  std::ptrdiff_t source_stride;
};

}  // namespace tiffin::kernels

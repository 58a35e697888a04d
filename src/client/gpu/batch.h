// Converts copies into work for the GPU's copy engines and the gather kernel. It makes no GPU call.
#pragma once

#include <span>
#include <vector>

#include "client/gpu/settings.h"
#include "util/kernels/copy_runs.h"

namespace tiffin::gpu {

enum class Direction : std::uint8_t { kToDevice, kToHost, kWithinDevice };

// Returns the host side of a copy, which is always contiguous.
inline std::span<std::byte> host_side(const kernels::Copy& copy, Direction direction) {
  return {direction == Direction::kToHost ? copy.target : const_cast<std::byte*>(copy.source),
          copy.run_bytes * copy.runs};
}

inline void set_host_side(kernels::Copy& copy, Direction direction, std::byte* host) {
  if (direction == Direction::kToHost) {
    copy.target = host;
  } else {
    copy.source = host;
  }
}

// Pinned memory that is registered in parts of equal size.
struct HostMemory {
  const std::byte* base = nullptr;
  std::uint64_t part_bytes = UINT64_MAX;
};

// Contiguous copies, in the form that the driver takes.
struct EngineCopies {
  void clear();
  void add(std::byte* target, const std::byte* source, std::size_t bytes);

  std::vector<void*> targets;
  std::vector<const void*> sources;
  std::vector<std::size_t> sizes;
};

// The work that is submitted to a GPU at once. Reusing a batch reuses its memory.
class Batch {
 public:
  // The memory that the batch may write to.
  struct Buffers {
    std::span<kernels::Copy> kernel_list;
    std::byte* device_buffer;  // Of at least Settings::batch_bytes.
  };

  // Adds as many copies from the front as fit, at least one, and returns their number.
  std::size_t fill(std::span<const kernels::Copy> copies, Direction direction,
                   const HostMemory& host, const Settings& settings, const Buffers& buffers);

  // In a copy to the device these run before the kernel, and otherwise after it.
  EngineCopies& engine_copies() { return engines_; }
  std::size_t kernel_copies() const { return kernel_copies_; }
  std::uint64_t bytes() const { return bytes_; }

 private:
  std::size_t measure(std::span<const kernels::Copy> copies, std::uint64_t max_bytes);
  Method choose(std::optional<Method> preferred) const;
  void add_for_engines(std::byte* target, const std::byte* source, std::size_t bytes);

  Direction direction_ = Direction::kToDevice;
  HostMemory host_;
  std::uint64_t bytes_ = 0;
  // The number of ranges after merging those that are adjacent on the host, and on both sides.
  std::size_t host_ranges_ = 0;
  std::size_t merged_copies_ = 0;
  bool is_strided_ = false;
  EngineCopies engines_;
  std::size_t kernel_copies_ = 0;
};

}  // namespace tiffin::gpu

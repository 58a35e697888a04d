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
  static constexpr std::size_t kMaxListBytes = 512 * kKiB;

  // Takes as many copies from the front as fit, at least one, and chooses their method. Returns
  // their number. They must stay in place until write() has returned.
  std::size_t select(std::span<const kernels::Copy> copies, Direction direction,
                     const Settings& settings);
  // Writes the kernel's list and engine_copies(). The two buffers have list_bytes() and
  // buffer_bytes().
  void write(const HostMemory& host, kernels::Copy* kernel_list, std::byte* device_buffer);

  // In a copy to the device these run before the kernel, and otherwise after it.
  EngineCopies& engine_copies() { return engines_; }
  std::size_t kernel_copies() const { return method_ == Method::kEngines ? 0 : copies_.size(); }
  bool kernel_accesses_host() const {
    return method_ == Method::kKernel && direction_ != Direction::kWithinDevice;
  }
  std::uint64_t bytes() const { return bytes_; }
  std::size_t list_bytes() const { return kernel_copies() * sizeof(kernels::Copy); }
  // The bytes with their padding, whatever the method.
  std::uint64_t buffer_bytes() const { return buffer_bytes_; }

 private:
  std::size_t measure(std::span<const kernels::Copy> copies, std::uint64_t max_bytes);
  Method choose(std::optional<Method> preferred) const;
  void add_for_engines(const HostMemory& host, std::byte* target, const std::byte* source,
                       std::size_t bytes);

  std::span<const kernels::Copy> copies_;
  Direction direction_ = Direction::kToDevice;
  Method method_ = Method::kEngines;
  std::uint64_t bytes_ = 0;
  std::uint64_t buffer_bytes_ = 0;
  // The number of ranges after merging those that are adjacent on the host, and on both sides.
  std::size_t host_ranges_ = 0;
  std::size_t merged_copies_ = 0;
  bool is_strided_ = false;
  EngineCopies engines_;
};

}  // namespace tiffin::gpu

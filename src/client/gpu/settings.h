// How a connection uses its GPUs. docs/gpu.md lists the variables that change these.
#pragma once

#include <cstdint>
#include <optional>

#include "util/sizes.h"

namespace tiffin::gpu {

// The ways in which bytes cross between the host and a GPU.
enum class Method : std::uint8_t {
  kEngines,   // The copy engines reach the caller's memory. Each copy must be one run.
  kBuffered,  // The copy engines reach a buffer on the GPU, and a kernel the caller's memory.
  kKernel,    // A kernel reaches both sides.
};

struct Settings {
  static constexpr std::uint64_t kMaxBatchBytes = 16 * kMiB;

  static Result<Settings> from_environment();

  std::optional<Method> method = std::nullopt;  // Chosen for each batch, if not given.
  // The most multiprocessors that a copy kernel takes.
  unsigned kernel_blocks = 8;
  // What the GPU is given at once.
  std::uint64_t batch_bytes = kMaxBatchBytes;
  // What one call to the driver registers of the arena. Other threads' calls wait for that long.
  std::uint64_t registration_bytes = 32 * kMiB;
  // The GPU memory that the arena's page tables may take. vLLM leaves 512 MiB to all that is not
  // PyTorch's, and this and the copy queues must fit in that.
  std::uint64_t page_table_bytes = 256 * kMiB;
};

}  // namespace tiffin::gpu

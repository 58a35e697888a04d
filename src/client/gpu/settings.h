// The settings for a session's GPU transfers. docs/guides/gpu.md lists their environment variables.
#pragma once

#include <cstdint>
#include <optional>

#include "util/sizes.h"

namespace tiffin::gpu {

// The ways to copy between the host and a GPU.
enum class Method : std::uint8_t {
  kEngines,   // The copy engines access the caller's memory. Each copy must be one run.
  kBuffered,  // The copy engines access a device buffer, and a kernel the caller's memory.
  kKernel,    // A kernel accesses both sides.
};

struct Settings {
  static constexpr std::uint64_t kMaxBatchBytes = 16 * kMiB;

  static Result<Settings> from_environment();

  std::optional<Method> method = std::nullopt;  // Chosen for each batch, if not given.
  // The most multiprocessors that a kernel occupies. A wide kernel is short, so that several fit in
  // the gap between two of the engine's. On an H100, 32 blocks copy 16 MiB in 17 µs.
  unsigned kernel_blocks = 32;
  // The most bytes that are submitted to the GPU at once.
  std::uint64_t batch_bytes = kMaxBatchBytes;
  // The bytes of the arena that one driver call registers. It blocks other threads' driver calls.
  std::uint64_t registration_bytes = 32 * kMiB;
  // The GPU memory that the arena's page tables may take. vLLM leaves 512 MiB for everything
  // outside PyTorch, and both this and the copy queues must fit in that.
  std::uint64_t page_table_bytes = 256 * kMiB;
};

}  // namespace tiffin::gpu

// Support for buffers in GPU memory. The CUDA back end is a module that is loaded on first use, so
// programs that use no GPU do not need CUDA.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "tiffin/result.h"

namespace tiffin {

namespace gpu {
class Device;
class Fence;
}  // namespace gpu

// Stands for host memory where a GPU ordinal is expected.
inline constexpr int kHost = -1;

// How a client's GPU transfers reach the arena, which is the node's shared memory. All fields are
// zero before the first call with a GPU, and for a node on the network.
struct GpuStats {
  std::uint64_t registered_bytes = 0;  // Bytes of the arena that GPUs copy to and from directly.
  std::uint64_t staged_bytes = 0;      // Total bytes copied through the staging ring instead.
  std::uint64_t page_table_bytes = 0;  // GPU memory used by the arena's registration.
  std::string registration_failure;    // Why registration of the arena stopped; otherwise empty.
};

// A handle to a GPU, for CallOptions::gpu. Immutable, cheap to copy and thread-safe. A handle must
// not be used after fork. When a call with a GPU returns, its work on the GPU has finished too.
class Gpu {
 public:
  // Opens the GPU with this CUDA ordinal. The first call for a device blocks while it runs a small
  // test copy in both directions. Fails if the back end cannot be loaded or the test fails.
  static Result<Gpu> open(int ordinal);

  // Returns a handle whose calls first wait for all work queued so far on `stream`, a cudaStream_t.
  // Does not wait itself. Fails with kInvalidArgument while the stream is being captured.
  Result<Gpu> after(std::uintptr_t stream) const;

  int ordinal() const;
  // These two accessors are for the library.
  gpu::Device& device() const { return *device_; }
  const gpu::Fence* fence() const { return fence_.get(); }

 private:
  explicit Gpu(gpu::Device* device) : device_(device) {}

  gpu::Device* device_;  // Lives as long as the process.
  std::shared_ptr<const gpu::Fence> fence_;
};

}  // namespace tiffin

// Lets a call's buffers be in a GPU's memory. The CUDA back end is a module that is loaded on first
// use, so nothing else needs CUDA.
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

// In place of a GPU's ordinal.
inline constexpr int kHost = -1;

// How a client's GPUs reach its node's arena. All is zero before the first call with a GPU, and for
// a node on the network.
struct GpuStats {
  std::uint64_t registered_bytes = 0;  // Of the arena. GPUs copy to and from these directly.
  std::uint64_t staged_bytes = 0;      // Copied through the staging ring instead, so far.
  std::uint64_t page_table_bytes = 0;  // The GPU memory that the registrations took.
  std::string registration_failure;    // Why the rest is not being registered, if it is not.
};

// Immutable, cheap to copy, and safe to share between threads. Not for use across fork.
class Gpu {
 public:
  // The first call for a device copies a little there and back, and fails with the reason if that
  // goes wrong.
  static Result<Gpu> open(int ordinal);

  // The same, for calls that must not begin before all that `stream`, a cudaStream_t, has been
  // given so far. A call has ended on the GPU too when it returns. Fails while the stream is being
  // captured.
  Result<Gpu> after(std::uintptr_t stream) const;

  int ordinal() const;
  gpu::Device& device() const { return *device_; }
  const gpu::Fence* fence() const { return fence_.get(); }

 private:
  explicit Gpu(gpu::Device* device) : device_(device) {}

  gpu::Device* device_;  // Lives as long as the process.
  std::shared_ptr<const gpu::Fence> fence_;
};

}  // namespace tiffin

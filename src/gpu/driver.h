// What the library asks of the CUDA module. The module links to nothing of ours, and plans nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/rotation.h"

namespace tiffin::gpu {

// Changes with any change to this file.
inline constexpr std::uint32_t kDriverVersion = 2;
// An extern "C" function of the module: Driver* (std::uint32_t version). Null for another version.
inline constexpr const char* kDriverEntry = "tiffin_gpu_driver";

// Null for success. The text is never freed.
using Failure = const char*;

enum class Method : std::uint8_t {
  kKernel,   // Any copies. It takes a few multiprocessors.
  kEngines,  // Copies of one run each, on the copy engines. The kernel stands in where need be.
};

// XXH3's pass over a value of more than 240 bytes, whose start is aligned to 8.
struct Sum {
  static constexpr std::size_t kSecretBytes = 192;
  static constexpr std::size_t kLanes = 8;

  const std::byte* value;
  std::size_t bytes;
  std::uint64_t lanes[kLanes];  // The accumulators, before and after.
};

// A stream of its own. For one thread at a time. Each call returns when its work has ended.
class Queue {
 public:
  virtual ~Queue() = default;
  // Host memory among the copies is pinned.
  virtual Failure copy(const kernels::Copy* copies, std::size_t count, Method method) = 0;
  // Their turns may be in any memory of the host.
  virtual Failure rotate(const kernels::Rotation* rotations, std::size_t count) = 0;
  virtual Failure accumulate(Sum* sums, std::size_t count, const std::uint8_t* secret) = 0;
};

// Between enter() and leave(), a thread's calls act on that device.
class Driver {
 public:
  virtual ~Driver() = default;
  virtual Failure enter(int ordinal, void** previous) = 0;
  virtual void leave(void* previous) = 0;

  virtual Failure make_queue(Queue** queue) = 0;
  // For all devices, at the same address.
  virtual Failure pin(void* host, std::size_t bytes) = 0;
  virtual void unpin(void* host) = 0;
  virtual Failure allocate(std::size_t bytes, void** memory) = 0;
  virtual void release(void* memory) = 0;
  virtual Failure record(std::uintptr_t stream, void** event) = 0;
  virtual Failure query(void* event, bool* passed) = 0;
  virtual void destroy(void* event) = 0;
};

}  // namespace tiffin::gpu

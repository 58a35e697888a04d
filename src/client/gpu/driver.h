// The interface between the library and the CUDA module. The module links to nothing of Tiffin's,
// and only executes what the library has planned.
#pragma once

#include <cstddef>
#include <cstdint>

#include "util/kernels/rotation.h"

namespace tiffin::gpu {

// Raise this with any change to the binary interface in this file.
inline constexpr std::uint32_t kDriverVersion = 3;
// The module's extern "C" function, Driver* (std::uint32_t version). It returns null on a mismatch.
inline constexpr const char* kDriverEntry = "tiffin_gpu_driver";

// Null for success. The text is never freed.
using DriverError = const char*;
using Stream = void*;
using Event = void*;

// The state of XXH3's accumulation over a value of more than 240 bytes, aligned to 8.
struct Xxh3State {
  static constexpr std::size_t kSecretBytes = 192;
  static constexpr std::size_t kLanes = 8;

  const std::byte* value;
  std::size_t bytes;
  std::uint64_t lanes[kLanes];  // The accumulators, as input and output.
};

// The state of the calling thread that enter() changes.
struct ThreadState {
  void* context = nullptr;
  int capture_mode = 0;
};

// Between enter() and leave(), a thread's calls act on that device, and do not disturb a CUDA graph
// that any thread is capturing. leave() follows enter() even if that failed.
class Driver {
 public:
  virtual ~Driver() = default;
  virtual DriverError enter(int ordinal, ThreadState* previous) = 0;
  virtual void leave(const ThreadState& previous) = 0;

  // Such as "0000:3B:00.0".
  virtual DriverError pci_address(int ordinal, char* text, int capacity) = 0;
  virtual DriverError free_memory(std::size_t* bytes) = 0;
  virtual DriverError allocate(std::size_t bytes, void** memory) = 0;
  virtual void release(void* memory) = 0;
  // Pins the memory, and maps it for all devices at its host address.
  virtual DriverError register_host(void* host, std::size_t bytes) = 0;
  virtual void unregister_host(void* host) = 0;

  // The stream has the highest priority, and does not synchronize with the default stream.
  virtual DriverError create_stream(Stream* stream) = 0;
  virtual void destroy_stream(Stream stream) = 0;
  virtual DriverError synchronize_stream(Stream stream) = 0;
  virtual DriverError is_capturing(Stream stream, bool* capturing) = 0;

  virtual DriverError create_event(Event* event) = 0;
  virtual void destroy_event(Event event) = 0;
  virtual DriverError record(Event event, Stream stream) = 0;
  virtual DriverError make_stream_wait(Stream stream, Event event) = 0;
  virtual DriverError query(Event event, bool* passed) = 0;
  // Blocks without spinning.
  virtual DriverError synchronize_event(Event event) = 0;

  // The rest only queue their work.

  // Uses the copy engines, in any order. Each copy's host side must be within one registration.
  virtual DriverError copy(Stream stream, void* const* targets, const void* const* sources,
                           const std::size_t* sizes, std::size_t count) = 0;
  // These run kernels of at most `blocks` thread blocks. The lists, and all memory that they point
  // at, must be accessible to the GPU. A list of copies must be aligned to 16 bytes.
  virtual DriverError gather(Stream stream, const kernels::Copy* copies, std::size_t count,
                             std::size_t total_bytes, unsigned blocks) = 0;
  virtual DriverError rotate(Stream stream, const kernels::Rotation* rotations, std::size_t count,
                             unsigned blocks) = 0;
  virtual DriverError accumulate(Stream stream, Xxh3State* states, std::size_t count,
                                 const std::uint8_t* secret) = 0;
};

}  // namespace tiffin::gpu

// Implements the fake CUDA runtime, and compiles the real CUDA module against it.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#pragma GCC visibility push(default)
#include "controls.h"
#pragma GCC visibility pop
#include "client/cuda/module.cu"  // NOLINT(bugprone-suspicious-include)

struct FakeStream {
  std::deque<std::function<cudaError_t()>> queued;
  std::uint64_t ran = 0;

  cudaError_t run_until(std::uint64_t position) {
    cudaError_t outcome = cudaSuccess;
    for (; ran < position; ++ran, queued.pop_front()) {
      if (const cudaError_t error = queued.front()(); error != cudaSuccess) outcome = error;
    }
    return outcome;
  }
  std::uint64_t end() const { return ran + queued.size(); }
};

struct FakeEvent {
  std::shared_ptr<FakeStream> stream;  // Null for a test's own stream, which is only a number.
  std::uint64_t position = 0;          // The position in `stream`, or else that number.

  cudaError_t wait() const { return stream ? stream->run_until(position) : cudaSuccess; }
};

namespace {

using Ranges = std::map<std::uintptr_t, std::size_t>;

struct Machine {
  tiffin::test::FakeCuda controls;
  std::mutex mutex;  // Guards all below, and all streams and events.
  Ranges pinned;
  Ranges device;
  std::map<cudaStream_t, std::shared_ptr<FakeStream>> streams;
};

// Never destroyed: background threads outlive main.
Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}
tiffin::test::FakeCuda& controls() { return machine().controls; }

thread_local int current_device = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

std::uintptr_t address_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

cudaError_t violation(cudaError_t error) { return ++controls().violations, error; }

// Wraps a call that CUDA forbids during a graph capture.
template <class F>
cudaError_t unsafe_in_capture(F call) {
  if (controls().capturing_stream != 0 && capture_mode != cudaStreamCaptureModeRelaxed)
    return violation(cudaErrorStreamCaptureUnsupported);
  const std::scoped_lock lock(machine().mutex);
  return call();
}

// Returns the bytes from `address` to the end of the range that contains it.
std::size_t bytes_left_in(const Ranges& ranges, std::uintptr_t address) {
  auto range = ranges.upper_bound(address);
  if (range == ranges.begin()) return 0;
  --range;
  return range->first + range->second > address ? range->first + range->second - address : 0;
}

std::size_t bytes_left_at(std::uintptr_t address) {
  return std::max(bytes_left_in(machine().pinned, address),
                  bytes_left_in(machine().device, address));
}

// A kernel, unlike a copy engine, may pass from one registration into the next.
bool is_mapped(const void* start, std::size_t bytes) {
  for (std::uintptr_t at = address_of(start); at < address_of(start) + bytes;
       at += bytes_left_at(at)) {
    if (bytes_left_at(at) == 0) return false;
  }
  return true;
}

bool is_mapped(const tiffin::kernels::Copy& copy) {
  for (const std::size_t run : {std::size_t{0}, copy.runs - 1}) {
    const auto steps = static_cast<std::ptrdiff_t>(run);
    if (!is_mapped(copy.target + (steps * copy.target_stride), copy.run_bytes) ||
        !is_mapped(copy.source + (steps * copy.source_stride), copy.run_bytes)) {
      return false;
    }
  }
  return true;
}

template <class Item, class IsMapped>
bool all_mapped(const Item* list, std::size_t count, IsMapped is_item_mapped) {
  return is_mapped(list, count * sizeof(Item)) && std::all_of(list, list + count, is_item_mapped);
}

}  // namespace

bool is_accessible(const tiffin::kernels::Copy* list, std::size_t count) {
  return all_mapped(list, count, [](const auto& copy) { return is_mapped(copy); });
}

bool is_accessible(const tiffin::kernels::Rotation* list, std::size_t count) {
  return all_mapped(list, count, [](const auto& rotation) {
    return is_mapped(rotation.rows) &&
           is_mapped(rotation.cos_sin_cache,
                     rotation.rows.runs * 2 * rotation.size * sizeof(float));
  });
}

bool is_accessible(const tiffin::gpu::Xxh3State* list, std::size_t count) {
  return all_mapped(list, count, [](const auto& sum) { return is_mapped(sum.value, sum.bytes); });
}

cudaError_t queue_kernel(cudaStream_t stream, dim3 blocks, dim3 threads,
                         std::function<bool()> is_valid, std::function<void()> body) {
  if (controls().refuses_launches != 0) return cudaErrorInvalidValue;
  if (blocks.x == 0) return violation(cudaErrorInvalidValue);
  while (controls().launches >= controls().launches_allowed) std::this_thread::yield();
  const std::scoped_lock lock(machine().mutex);
  ++controls().launches;
  controls().most_blocks = std::max<std::uint64_t>(controls().most_blocks, blocks.x);
  const unsigned first_thread = current_device == tiffin::test::kLossyGpu ? 1 : 0;
  stream->queued.emplace_back([=, is_valid = std::move(is_valid), body = std::move(body)] {
    if (!is_valid()) return violation(cudaErrorIllegalAddress);
    gridDim = blocks;
    blockDim = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) {
      for (threadIdx.x = first_thread; threadIdx.x < threads.x; ++threadIdx.x) body();
    }
    return cudaSuccess;
  });
  return cudaSuccess;
}

// NOLINTBEGIN(readability-identifier-naming): they are CUDA's.
const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInvalidDevice) return "invalid device ordinal";
  if (error == cudaErrorIllegalAddress) return "an illegal memory access was encountered";
  if (error == cudaErrorStreamCaptureUnsupported) return "not permitted when stream is capturing";
  return "invalid argument";
}

cudaError_t cudaSetDevice(int ordinal) {
  current_device = ordinal;
  return ordinal >= 0 && ordinal < tiffin::test::kAbsentGpu ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int capacity, int ordinal) {
  const int length =
      std::snprintf(text, static_cast<std::size_t>(capacity), "FFFF:%02X:00.0", ordinal);
  return length < capacity ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return unsafe_in_capture([&] {
    *total = controls().free_bytes;
    *free = *total - std::min(*total, controls().pinned_bytes / 512);  // Less the page tables.
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  return unsafe_in_capture([&] {
    if (::posix_memalign(memory, 4096, bytes) != 0) return cudaErrorInvalidValue;
    machine().device[address_of(*memory)] = bytes;
    return ++controls().allocations, cudaSuccess;
  });
}

cudaError_t cudaFree(void* memory) {
  return unsafe_in_capture([&] {
    machine().device.erase(address_of(memory));
    std::free(memory);
    return ++controls().allocations, cudaSuccess;
  });
}

cudaError_t cudaHostRegister(void* host, std::size_t bytes, int /*flags*/) {
  while (bytes > controls().quick_registration_bytes) std::this_thread::yield();
  return unsafe_in_capture([&] {
    Ranges& pinned = machine().pinned;
    const auto next = pinned.lower_bound(address_of(host));
    if (bytes > controls().max_registration_bytes || bytes_left_in(pinned, address_of(host)) != 0 ||
        (next != pinned.end() && next->first < address_of(host) + bytes)) {
      return violation(cudaErrorInvalidValue);
    }
    pinned.emplace(address_of(host), bytes);
    controls().pinned_bytes += bytes;
    return ++controls().allocations, cudaSuccess;
  });
}

cudaError_t cudaHostUnregister(void* host) {
  return unsafe_in_capture([&] {
    const auto registration = machine().pinned.extract(address_of(host));
    if (!registration) return violation(cudaErrorInvalidValue);
    ++controls().allocations;
    return controls().pinned_bytes -= registration.mapped(), cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, int /*flags*/, int /*priority*/) {
  const std::scoped_lock lock(machine().mutex);
  const auto created = std::make_shared<FakeStream>();
  machine().streams.emplace(*stream = created.get(), created);
  return ++controls().allocations, cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::scoped_lock lock(machine().mutex);
  return machine().streams.erase(stream), cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return unsafe_in_capture([&] { return stream->run_until(stream->end()); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool is_captured = stream != nullptr && address_of(stream) == controls().capturing_stream;
  *status = is_captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int /*flags*/) {
  const std::scoped_lock lock(machine().mutex);
  stream->queued.emplace_back([as_recorded = *event] { return as_recorded.wait(); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int /*flags*/) {
  return *event = new FakeEvent, ++controls().allocations, cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return unsafe_in_capture([&] { return delete event, cudaSuccess; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::scoped_lock lock(machine().mutex);
  const auto own = machine().streams.find(stream);
  *event = own != machine().streams.end() ? FakeEvent{own->second, stream->end()}
                                          : FakeEvent{nullptr, address_of(stream)};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return unsafe_in_capture([&] {
    const bool is_busy =
        !event->stream && event->position != 0 && event->position == controls().busy_stream;
    return is_busy ? cudaErrorNotReady : event->wait();
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return unsafe_in_capture([&] { return event->wait(); });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes, int /*kind*/,
                            cudaStream_t stream) {
  const auto is_valid = [=] {
    return bytes > 0 && bytes_left_at(address_of(target)) >= bytes &&
           bytes_left_at(address_of(source)) >= bytes;
  };
  const std::scoped_lock lock(machine().mutex);
  if (!is_valid()) return violation(cudaErrorInvalidValue);
  ++controls().engine_copies;
  stream->queued.emplace_back([=] {
    if (!is_valid()) return violation(cudaErrorIllegalAddress);
    return std::memcpy(target, source, bytes), cudaSuccess;
  });
  return cudaSuccess;
}

cudaError_t cudaMemcpyBatchAsync(void* const* targets, const void* const* sources,
                                 const std::size_t* sizes, std::size_t count,
                                 cudaMemcpyAttributes* /*attributes*/, std::size_t* /*firsts*/,
                                 std::size_t /*attribute_count*/, cudaStream_t stream) {
  cudaError_t outcome = controls().refuses_batches != 0 ? cudaErrorInvalidValue : cudaSuccess;
  // A batch promises no order.
  for (std::size_t at = count; at-- > 0 && outcome == cudaSuccess;)
    outcome = cudaMemcpyAsync(targets[at], sources[at], sizes[at], cudaMemcpyDefault, stream);
  return outcome;
}

// Fakes the driver's call for one query only: the memory type, followed by the device ordinal.
extern "C" __attribute__((visibility("default"))) int cuPointerGetAttributes(
    unsigned count, const int* attributes, void** results, std::uintptr_t address) {
  if (count != 2 || attributes[0] != 2 || attributes[1] != 9) return 1;
  const std::scoped_lock lock(machine().mutex);
  *static_cast<unsigned*>(results[0]) = bytes_left_in(machine().device, address) != 0 ? 2 : 0;
  *static_cast<int*>(results[1]) = 0;
  return 0;
}
// NOLINTEND(readability-identifier-naming)

tiffin::test::FakeCuda* tiffin_fake_cuda() { return &controls(); }

void tiffin_fake_device_memory(std::uintptr_t start, std::size_t bytes) {
  const std::scoped_lock lock(machine().mutex);
  if (bytes == 0) {
    machine().device.erase(start);
  } else {
    machine().device[start] = bytes;
  }
}

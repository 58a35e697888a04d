// The CUDA module on a fake runtime, with a fake cuFile beside it.
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "controls.h"
#include "cuda/module.cu"  // NOLINT(bugprone-suspicious-include)

#define TIFFIN_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

tiffin::test::FakeCuda controls;
thread_local int current_device = 0;
std::mutex pinned_mutex;
std::map<void*, std::size_t> pinned;
std::uintptr_t device_start = 0;
std::size_t device_bytes = 0;

struct Outcome {
  int error;
  int cuda_error;
};
struct Description {
  int type;
  alignas(8) int descriptor;
};

}  // namespace

struct FakeEvent {
  std::uintptr_t stream = 0;
};

// NOLINTBEGIN(readability-identifier-naming): they are CUDA's and cuFile's.
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid argument";
}

cudaError_t cudaSetDevice(int ordinal) {
  current_device = ordinal;
  return ordinal >= 0 && ordinal < tiffin::test::kAbsentGpu ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int /*flags*/) {
  return *event = new FakeEvent, cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->stream = reinterpret_cast<std::uintptr_t>(stream);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->stream != 0 && event->stream == controls.busy_stream ? cudaErrorNotReady
                                                                     : cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  return ::posix_memalign(memory, 4096, bytes) == 0 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }

cudaError_t cudaHostRegister(void* host, std::size_t bytes, int /*flags*/) {
  const std::scoped_lock lock(pinned_mutex);
  if (!pinned.emplace(host, bytes).second) return cudaErrorInvalidValue;
  controls.pinned_bytes += bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* host) {
  const std::scoped_lock lock(pinned_mutex);
  controls.pinned_bytes -= pinned.extract(host).mapped();
  return cudaSuccess;
}

cudaError_t cudaMemcpyBatchAsync(void* const* targets, const void* const* sources,
                                 const std::size_t* sizes, std::size_t count,
                                 cudaMemcpyAttributes* /*attributes*/, std::size_t* /*firsts*/,
                                 std::size_t /*attribute_count*/, cudaStream_t /*stream*/) {
  if (controls.refuses_batches != 0) return cudaErrorInvalidValue;
  ++controls.batches;
  for (std::size_t at = 0; at < count; ++at) std::memcpy(targets[at], sources[at], sizes[at]);
  return cudaSuccess;
}

cudaError_t run_threads(dim3 blocks, dim3 threads, const std::function<void()>& body) {
  while (controls.launches >= controls.launches_allowed) std::this_thread::yield();
  ++controls.launches;
  gridDim = blocks;
  blockDim = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) {
    for (threadIdx.x = current_device == tiffin::test::kLossyGpu ? 1 : 0; threadIdx.x < threads.x;
         ++threadIdx.x)
      body();
  }
  return cudaSuccess;
}

TIFFIN_EXPORT tiffin::test::FakeCuda* tiffin_fake_cuda() { return &controls; }

// Has the driver say that this memory is on GPU 0.
TIFFIN_EXPORT void tiffin_fake_device_memory(std::uintptr_t start, std::size_t bytes) {
  device_start = start;
  device_bytes = bytes;
}

// Only for the type of memory and then the ordinal.
TIFFIN_EXPORT int cuPointerGetAttributes(unsigned count, const int* attributes, void** answers,
                                         std::uintptr_t address) {
  if (count != 2 || attributes[0] != 2 || attributes[1] != 9) return 1;
  *static_cast<unsigned*>(answers[0]) = address - device_start < device_bytes ? 2 : 0;
  *static_cast<int*>(answers[1]) = 0;
  return 0;
}

TIFFIN_EXPORT Outcome cuFileDriverOpen() { return {}; }
TIFFIN_EXPORT Outcome cuFileBufRegister(const void* /*buffer*/, std::size_t /*bytes*/,
                                        int /*flags*/) {
  return {};
}
TIFFIN_EXPORT Outcome cuFileBufDeregister(const void* /*buffer*/) { return {}; }
TIFFIN_EXPORT void cuFileHandleDeregister(void* handle) { delete static_cast<int*>(handle); }

TIFFIN_EXPORT Outcome cuFileHandleRegister(void** handle, Description* description) {
  if (controls.refuses_files != 0 || description->type != 1) return {5008, 0};
  *handle = new int(description->descriptor);
  return {};
}

TIFFIN_EXPORT ssize_t cuFileRead(void* handle, void* buffer, std::size_t bytes, off_t offset,
                                 off_t buffer_offset) {
  controls.file_bytes += bytes;
  return ::pread(*static_cast<int*>(handle), static_cast<char*>(buffer) + buffer_offset, bytes,
                 offset);
}
// NOLINTEND(readability-identifier-naming)

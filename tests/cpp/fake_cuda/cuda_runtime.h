// As much of the CUDA runtime as the module uses, on the CPU, so that its real source can be tested
// without a GPU. Work runs at once, a thread after another.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <utility>

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): they are CUDA's.
#define __global__ inline
#define __device__
#define CUDART_VERSION 13000

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidDevice, cudaErrorNotReady };
enum {
  cudaStreamNonBlocking,
  cudaEventDisableTiming,
  cudaEventBlockingSync,
  cudaHostAllocPortable,
  cudaHostAllocMapped,
  cudaHostRegisterPortable,
  cudaHostRegisterMapped,
  cudaMemcpyHostToDevice,
  cudaMemcpySrcAccessOrderStream
};
struct cudaMemcpyAttributes {
  int srcAccessOrder;
};
struct dim3 {
  explicit dim3(unsigned count = 0) noexcept : x(count) {}
  unsigned x;
};
using cudaStream_t = struct FakeStream*;
using cudaEvent_t = struct FakeEvent*;
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* /*stream*/, int /*flags*/) {
  return cudaSuccess;
}
inline cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int ordinal);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaMalloc(void** memory, std::size_t bytes);
cudaError_t cudaFree(void* memory);
inline cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, int /*flags*/) {
  return cudaMalloc(memory, bytes);
}
inline cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
cudaError_t cudaHostRegister(void* host, std::size_t bytes, int flags);
cudaError_t cudaHostUnregister(void* host);
inline cudaError_t cudaHostGetDevicePointer(void** device, void* host, int /*flags*/) {
  return *device = host, cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes,
                                   int /*kind*/, cudaStream_t /*stream*/) {
  return std::memcpy(target, source, bytes), cudaSuccess;
}
cudaError_t cudaMemcpyBatchAsync(void* const* targets, const void* const* sources,
                                 const std::size_t* sizes, std::size_t count,
                                 cudaMemcpyAttributes* attributes, std::size_t* firsts,
                                 std::size_t attribute_count, cudaStream_t stream);

cudaError_t run_threads(dim3 blocks, dim3 threads, const std::function<void()>& body);

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 blocks, dim3 threads,
                             void** arguments, std::size_t /*shared_bytes*/,
                             cudaStream_t /*stream*/) {
  return run_threads(blocks, threads, [&] {
    [&]<std::size_t... kAt>(std::index_sequence<kAt...>) {
      kernel(*static_cast<Parameters*>(arguments[kAt])...);
    }(std::index_sequence_for<Parameters...>());
  });
}
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

// Declares the part of the CUDA runtime that the module uses. The fake runs on the CPU, so that the
// module's real source can be tested without a GPU.
//
// It is stricter than a GPU. Work runs only when something waits for it, so a missing wait gives
// wrong bytes. It rejects a copy from memory that is not pinned, a copy across two registrations, a
// registration over a set size, and a call that is unsafe during a graph capture.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>

#include "client/gpu/driver.h"

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): they are CUDA's.
#define __global__ inline
#define __device__
#define __launch_bounds__(threads)
#define CUDART_VERSION 13000

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidDevice,
  cudaErrorNotReady,
  cudaErrorIllegalAddress,
  cudaErrorStreamCaptureUnsupported
};
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum {
  cudaStreamNonBlocking,
  cudaEventDisableTiming,
  cudaEventBlockingSync,
  cudaHostRegisterPortable,
  cudaHostRegisterMapped,
  cudaMemcpyDefault,
  cudaMemcpySrcAccessOrderStream,
  cudaMemcpyFlagPreferOverlapWithCompute
};
struct cudaMemcpyAttributes {
  int srcAccessOrder;
  int flags;
};
struct dim3 {
  explicit dim3(unsigned count = 0) noexcept : x(count) {}
  unsigned x;
};
using cudaStream_t = struct FakeStream*;
using cudaEvent_t = struct FakeEvent*;
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int ordinal);
cudaError_t cudaDeviceGetPCIBusId(char* text, int capacity, int ordinal);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total);
cudaError_t cudaMalloc(void** memory, std::size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaHostRegister(void* host, std::size_t bytes, int flags);
cudaError_t cudaHostUnregister(void* host);
inline cudaError_t cudaHostGetDevicePointer(void** device, void* host, int /*flags*/) {
  return *device = host, cudaSuccess;
}

inline cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return *lowest = *highest = 0, cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, int flags, int priority);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventDestroy(cudaEvent_t event);

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes, int kind,
                            cudaStream_t stream);
cudaError_t cudaMemcpyBatchAsync(void* const* targets, const void* const* sources,
                                 const std::size_t* sizes, std::size_t count,
                                 cudaMemcpyAttributes* attributes, std::size_t* firsts,
                                 std::size_t attribute_count, cudaStream_t stream);

// Whether a GPU can access a kernel's list, and all memory that the list points at.
bool is_accessible(const tiffin::kernels::Copy* list, std::size_t count);
bool is_accessible(const tiffin::kernels::Rotation* list, std::size_t count);
bool is_accessible(const tiffin::gpu::Xxh3State* list, std::size_t count);

// The threads run one after another.
cudaError_t queue_kernel(cudaStream_t stream, dim3 blocks, dim3 threads,
                         std::function<bool()> is_valid, std::function<void()> body);

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 blocks, dim3 threads,
                             void** arguments, std::size_t /*shared_bytes*/, cudaStream_t stream) {
  const auto values = [&]<std::size_t... kAt>(std::index_sequence<kAt...>) {
    return std::tuple(*static_cast<Parameters*>(arguments[kAt])...);
  }(std::index_sequence_for<Parameters...>());
  return queue_kernel(
      stream, blocks, threads,
      [=] { return is_accessible(std::get<0>(values), std::get<1>(values)); },
      [=] { std::apply(kernel, values); });
}
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

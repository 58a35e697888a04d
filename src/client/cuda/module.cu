// Implements gpu::Driver on the CUDA runtime. It is built as libtiffin_cuda.so.
#include <dlfcn.h>

#include <algorithm>

#include "client/cuda/kernels.cuh"

#define TIFFIN_CUDA_TRY(call)                                  \
  do {                                                         \
    if (const DriverError failed = check(call)) return failed; \
  } while (false)

namespace tiffin::cuda {
namespace {

using gpu::DriverError;
using gpu::Event;
using gpu::Stream;

DriverError check(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // Clears the error, which a later launch would report as its own.
  return cudaGetErrorString(error);
}

cudaStream_t stream_of(Stream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t event_of(Event event) { return static_cast<cudaEvent_t>(event); }

template <class... Parameters>
DriverError launch(void (*kernel)(Parameters...), Stream stream, std::size_t blocks,
                   unsigned threads, Parameters... values) {
  void* arguments[] = {static_cast<void*>(&values)...};
  return check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads),
                                arguments, 0, stream_of(stream)));
}

class Runtime final : public gpu::Driver {
 public:
  // leave() restores the context instead of the device, which would create a context on a thread
  // that had none.
  Runtime() {
    void* const library = ::dlopen("libcuda.so.1", RTLD_NOW);
    if (library == nullptr) return;
    get_context_ = reinterpret_cast<int (*)(void**)>(::dlsym(library, "cuCtxGetCurrent"));
    set_context_ = reinterpret_cast<int (*)(void*)>(::dlsym(library, "cuCtxSetCurrent"));
  }

  // Outside the relaxed mode, a registration or a wait on any thread would break a graph capture.
  // Tiffin's streams are never captured, so these calls are safe.
  DriverError enter(int ordinal, gpu::ThreadState* previous) override {
    *previous = {nullptr, kUnchanged};
    if (get_context_ != nullptr) get_context_(&previous->context);
    TIFFIN_CUDA_TRY(cudaSetDevice(ordinal));
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    TIFFIN_CUDA_TRY(cudaThreadExchangeStreamCaptureMode(&mode));
    previous->capture_mode = mode;
    return nullptr;
  }

  void leave(const gpu::ThreadState& previous) override {
    if (previous.capture_mode != kUnchanged) {
      auto mode = static_cast<cudaStreamCaptureMode>(previous.capture_mode);
      check(cudaThreadExchangeStreamCaptureMode(&mode));
    }
    if (set_context_ != nullptr) set_context_(previous.context);
  }

  DriverError pci_address(int ordinal, char* text, int capacity) override {
    return check(cudaDeviceGetPCIBusId(text, capacity, ordinal));
  }

  DriverError free_memory(std::size_t* bytes) override {
    std::size_t total = 0;
    return check(cudaMemGetInfo(bytes, &total));
  }

  DriverError allocate(std::size_t bytes, void** memory) override {
    return check(cudaMalloc(memory, bytes));
  }
  void release(void* memory) override { check(cudaFree(memory)); }

  DriverError register_host(void* host, std::size_t bytes) override {
    TIFFIN_CUDA_TRY(
        cudaHostRegister(host, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped));
    void* device_address = nullptr;
    if (check(cudaHostGetDevicePointer(&device_address, host, 0)) == nullptr &&
        device_address == host)
      return nullptr;
    unregister_host(host);
    return "the device cannot reach pinned memory at its host address";
  }
  void unregister_host(void* host) override { check(cudaHostUnregister(host)); }

  // With a lower priority, a short kernel would wait for all blocks of the engine's next ones.
  DriverError create_stream(Stream* stream) override {
    int lowest = 0;
    int highest = 0;
    TIFFIN_CUDA_TRY(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    cudaStream_t created = nullptr;
    TIFFIN_CUDA_TRY(cudaStreamCreateWithPriority(&created, cudaStreamNonBlocking, highest));
    *stream = created;
    return nullptr;
  }
  void destroy_stream(Stream stream) override { check(cudaStreamDestroy(stream_of(stream))); }
  DriverError synchronize_stream(Stream stream) override {
    return check(cudaStreamSynchronize(stream_of(stream)));
  }

  DriverError is_capturing(Stream stream, bool* capturing) override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    TIFFIN_CUDA_TRY(cudaStreamIsCapturing(stream_of(stream), &status));
    *capturing = status != cudaStreamCaptureStatusNone;
    return nullptr;
  }

  DriverError create_event(Event* event) override {
    cudaEvent_t created = nullptr;
    TIFFIN_CUDA_TRY(
        cudaEventCreateWithFlags(&created, cudaEventDisableTiming | cudaEventBlockingSync));
    *event = created;
    return nullptr;
  }
  void destroy_event(Event event) override { check(cudaEventDestroy(event_of(event))); }
  DriverError record(Event event, Stream stream) override {
    return check(cudaEventRecord(event_of(event), stream_of(stream)));
  }
  DriverError make_stream_wait(Stream stream, Event event) override {
    return check(cudaStreamWaitEvent(stream_of(stream), event_of(event), 0));
  }

  DriverError query(Event event, bool* passed) override {
    const cudaError_t state = cudaEventQuery(event_of(event));
    *passed = state == cudaSuccess;
    return state == cudaErrorNotReady ? nullptr : check(state);
  }
  DriverError synchronize_event(Event event) override {
    return check(cudaEventSynchronize(event_of(event)));
  }

  DriverError copy(Stream stream, void* const* targets, const void* const* sources,
                   const std::size_t* sizes, std::size_t count) override {
#if CUDART_VERSION >= 13000
    cudaMemcpyAttributes attributes{};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
    std::size_t first = 0;
    if (count > 1 && check(cudaMemcpyBatchAsync(targets, sources, sizes, count, &attributes, &first,
                                                1, stream_of(stream))) == nullptr) {
      return nullptr;
    }
#endif
    // A rejected batch may have queued some of its copies. Repeating those is harmless.
    for (std::size_t i = 0; i < count; ++i) {
      TIFFIN_CUDA_TRY(
          cudaMemcpyAsync(targets[i], sources[i], sizes[i], cudaMemcpyDefault, stream_of(stream)));
    }
    return nullptr;
  }

  DriverError gather(Stream stream, const kernels::Copy* copies, std::size_t count,
                     std::size_t total_bytes, unsigned blocks) override {
    // Each copy gets as many threads as can keep all of their loads in flight.
    unsigned width = kWarpThreads;
    while (width < kBlockThreads && 2 * width * kBytesInFlight <= total_bytes / count) width *= 2;
    const std::size_t needed = ((count * width) + kBlockThreads - 1) / kBlockThreads;
    return launch(cuda::gather, stream, std::min<std::size_t>(needed, blocks), kBlockThreads,
                  copies, count, width);
  }

  DriverError rotate(Stream stream, const kernels::Rotation* rotations, std::size_t count,
                     unsigned blocks) override {
    return launch(cuda::rotate, stream, std::min<std::size_t>(count, blocks), kBlockThreads,
                  rotations, count);
  }

  DriverError accumulate(Stream stream, gpu::Xxh3State* checksums, std::size_t count,
                         const std::uint8_t* key) override {
    Secret secret;
    std::memcpy(secret.bytes, key, sizeof secret.bytes);
    return launch(cuda::accumulate, stream, count, gpu::Xxh3State::kLanes, checksums, count,
                  secret);
  }

 private:
  static constexpr int kUnchanged = -1;

  int (*get_context_)(void**) = nullptr;
  int (*set_context_)(void*) = nullptr;
};

}  // namespace
}  // namespace tiffin::cuda

extern "C" __attribute__((visibility("default"))) tiffin::gpu::Driver* tiffin_gpu_driver(
    std::uint32_t version) {
  // Never destroyed: jobs may outlive main.
  static auto* const runtime = new tiffin::cuda::Runtime;
  return version == tiffin::gpu::kDriverVersion ? runtime : nullptr;
}

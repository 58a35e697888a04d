// libtiffin_cuda.so: gpu::Driver on the CUDA runtime.
#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "cuda/kernels.cuh"

#define TIFFIN_CUDA_TRY(call)                              \
  do {                                                     \
    if (const Failure failed = check(call)) return failed; \
  } while (false)

namespace tiffin::cuda {
namespace {

using gpu::Failure;
using kernels::Copy;
using kernels::Rotation;

Failure check(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // Or a later launch would report it as its own.
  return cudaGetErrorString(error);
}

class Stream final : public gpu::Queue {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() override {
    if (list_ != nullptr) cudaFreeHost(list_);
    if (turns_ != nullptr) cudaFree(turns_);
    if (ended_ != nullptr) cudaEventDestroy(ended_);
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  Failure open() {
    TIFFIN_CUDA_TRY(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    TIFFIN_CUDA_TRY(
        cudaEventCreateWithFlags(&ended_, cudaEventDisableTiming | cudaEventBlockingSync));
    // Freeing pinned memory stalls the whole device, so this never grows.
    return check(cudaHostAlloc(&list_, kListBytes, cudaHostAllocPortable | cudaHostAllocMapped));
  }

  Failure copy(const Copy* copies, std::size_t count, gpu::Method method) override {
    if (method == gpu::Method::kEngines && has_batches_) {
      const Failure refused = start_batch(copies, count);
      // Some may have begun even so.
      if (const Failure failed = finish(); failed != nullptr || refused == nullptr) return failed;
      has_batches_ = false;
    }
    for (std::size_t done = 0, part = 0; done < count; done += part) {
      part = std::min(count - done, kListBytes / sizeof(Copy));
      if (const Failure failed = launch(gather, copies + done, part)) return failed;
    }
    return nullptr;
  }

  // Every head of every layer reads the same turns, so those cross the bus once, ahead of them.
  Failure rotate(const Rotation* rotations, std::size_t count) override {
    if (turns_ == nullptr) TIFFIN_CUDA_TRY(cudaMalloc(&turns_, kListBytes));
    for (std::size_t done = 0; done < count;) {
      std::vector<Rotation> part;
      std::map<std::pair<const float*, std::size_t>, std::size_t> offsets;
      std::size_t used = 0;
      for (; done < count && part.size() < kListBytes / sizeof(Rotation); ++done) {
        Rotation rotation = rotations[done];
        const std::size_t floats = rotation.rows.runs * 2 * rotation.size;
        const auto [entry, is_new] = offsets.try_emplace({rotation.turns, floats}, used);
        if (is_new && (used + floats) * sizeof(float) > kListBytes) break;
        if (is_new) std::copy_n(rotation.turns, floats, static_cast<float*>(list_) + used);
        used += is_new ? floats : 0;
        rotation.turns = static_cast<const float*>(turns_) + entry->second;
        part.push_back(rotation);
      }
      if (part.empty()) return "the turns of one rotation exceed 3 MiB";
      TIFFIN_CUDA_TRY(
          cudaMemcpyAsync(turns_, list_, used * sizeof(float), cudaMemcpyHostToDevice, stream_));
      if (const Failure failed = finish()) return failed;
      if (const Failure failed = launch(cuda::rotate, part.data(), part.size())) return failed;
    }
    return nullptr;
  }

  Failure accumulate(gpu::Sum* sums, std::size_t count, const std::uint8_t* key) override {
    Secret secret;
    std::memcpy(secret.bytes, key, sizeof secret.bytes);
    for (std::size_t done = 0, part = 0; done < count; done += part) {
      part = std::min(count - done, kListBytes / sizeof(gpu::Sum));
      std::memcpy(list_, sums + done, part * sizeof(gpu::Sum));
      void* arguments[] = {&list_, &part, &secret};
      TIFFIN_CUDA_TRY(cudaLaunchKernel(cuda::accumulate, dim3(static_cast<unsigned>(part)),
                                       dim3(gpu::Sum::kLanes), arguments, 0, stream_));
      if (const Failure failed = finish()) return failed;
      std::memcpy(sums + done, list_, part * sizeof(gpu::Sum));
    }
    return nullptr;
  }

 private:
  static constexpr std::size_t kListBytes = std::size_t{3} << 20U;  // 65,536 copies.

  template <class Item>
  Failure launch(void (*kernel)(const Item*, std::size_t), const Item* items, std::size_t count) {
    // Enough threads to fill the bus, and few enough to leave the engine its multiprocessors.
    constexpr std::size_t kMostBlocks = 64;
    constexpr unsigned kThreads = 256;
    std::memcpy(list_, items, count * sizeof(Item));
    void* arguments[] = {&list_, &count};
    const auto blocks = static_cast<unsigned>(count < kMostBlocks ? count : kMostBlocks);
    TIFFIN_CUDA_TRY(cudaLaunchKernel(kernel, dim3(blocks), dim3(kThreads), arguments, 0, stream_));
    return finish();
  }

  Failure finish() {
    // Whatever fails, nothing may still be running on return.
    if (check(cudaEventRecord(ended_, stream_)) != nullptr)
      return check(cudaStreamSynchronize(stream_));
    return check(cudaEventSynchronize(ended_));
  }

  Failure start_batch([[maybe_unused]] const Copy* copies, [[maybe_unused]] std::size_t count) {
#if CUDART_VERSION >= 13000
    std::vector<void*> targets;
    std::vector<const void*> sources;
    std::vector<std::size_t> sizes;
    for (const Copy* copy = copies; copy != copies + count; ++copy) {
      targets.push_back(copy->target);
      sources.push_back(copy->source);
      sizes.push_back(copy->run_bytes);
    }
    cudaMemcpyAttributes attributes{};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    std::size_t first = 0;
    return check(cudaMemcpyBatchAsync(targets.data(), sources.data(), sizes.data(), count,
                                      &attributes, &first, 1, stream_));
#else
    return "batched copies need CUDA 13";
#endif
  }

  cudaStream_t stream_ = nullptr;
  cudaEvent_t ended_ = nullptr;
  void* list_ = nullptr;   // What a kernel is to do, in pinned memory.
  void* turns_ = nullptr;  // As large, in the device's memory.
  bool has_batches_ = true;
};

class Runtime final : public gpu::Driver {
 public:
  // Restoring the context, not the device, starts no context on a thread that had none.
  Runtime() {
    void* const library = ::dlopen("libcuda.so.1", RTLD_NOW);
    if (library == nullptr) return;
    get_context_ = reinterpret_cast<int (*)(void**)>(::dlsym(library, "cuCtxGetCurrent"));
    set_context_ = reinterpret_cast<int (*)(void*)>(::dlsym(library, "cuCtxSetCurrent"));
  }

  Failure enter(int ordinal, void** previous) override {
    *previous = nullptr;
    if (get_context_ != nullptr) get_context_(previous);
    return check(cudaSetDevice(ordinal));
  }

  void leave(void* previous) override {
    if (previous != nullptr && set_context_ != nullptr) set_context_(previous);
  }

  Failure make_queue(gpu::Queue** queue) override {
    auto stream = std::make_unique<Stream>();
    if (const Failure failed = stream->open()) return failed;
    *queue = stream.release();
    return nullptr;
  }

  Failure pin(void* host, std::size_t bytes) override {
    TIFFIN_CUDA_TRY(
        cudaHostRegister(host, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped));
    void* seen_as = nullptr;
    if (check(cudaHostGetDevicePointer(&seen_as, host, 0)) == nullptr && seen_as == host)
      return nullptr;
    unpin(host);
    return "the device cannot reach pinned memory at its host address";
  }

  void unpin(void* host) override { check(cudaHostUnregister(host)); }

  Failure allocate(std::size_t bytes, void** memory) override {
    return check(cudaMalloc(memory, bytes));
  }
  void release(void* memory) override { check(cudaFree(memory)); }

  Failure record(std::uintptr_t stream, void** event) override {
    cudaEvent_t made = nullptr;
    TIFFIN_CUDA_TRY(cudaEventCreateWithFlags(&made, cudaEventDisableTiming));
    const Failure failed = check(cudaEventRecord(made, reinterpret_cast<cudaStream_t>(stream)));
    if (failed != nullptr) destroy(made);
    *event = made;
    return failed;
  }

  Failure query(void* event, bool* passed) override {
    const cudaError_t state = cudaEventQuery(static_cast<cudaEvent_t>(event));
    *passed = state == cudaSuccess;
    return state == cudaErrorNotReady ? nullptr : check(state);
  }

  void destroy(void* event) override { check(cudaEventDestroy(static_cast<cudaEvent_t>(event))); }

 private:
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

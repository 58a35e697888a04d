// The settings and counters through which a test controls the fake CUDA runtime.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace tiffin::test {

// The fake's devices.
inline constexpr int kSoundGpu = 0;
inline constexpr int kLossyGpu = 1;  // Its kernels skip a thread.
inline constexpr int kOtherGpu = 2;
inline constexpr int kAbsentGpu = 3;

// Each field is 8 bytes. tests/gpu_kit/fake.py depends on the order of the first four.
struct FakeCuda {
  // While a graph is captured in the global mode, only a thread in the relaxed mode may allocate,
  // register, query or wait.
  std::atomic<std::uint64_t> capturing_stream;
  // Calls that a real driver would have refused, or that would have made the GPU fault.
  std::atomic<std::uint64_t> violations;

  std::atomic<std::uint64_t> busy_stream;  // Events on this stream do not complete.
  std::atomic<std::uint64_t> launches_allowed{UINT64_MAX};          // Later launches block.
  std::atomic<std::uint64_t> quick_registration_bytes{UINT64_MAX};  // Larger registrations block.
  std::atomic<std::uint64_t> max_registration_bytes{std::uint64_t{256} << 20U};
  std::atomic<std::uint64_t> free_bytes{std::uint64_t{1} << 36U};
  std::atomic<std::uint64_t> refuses_batches;
  std::atomic<std::uint64_t> refuses_launches;
  std::atomic<std::uint64_t> refuses_files;
  std::atomic<std::uint64_t> fails_file_reads;
  std::atomic<std::uint64_t> is_in_compatibility_mode;

  std::atomic<std::uint64_t> launches;
  std::atomic<std::uint64_t> most_blocks;  // Of any launch.
  std::atomic<std::uint64_t> engine_copies;
  std::atomic<std::uint64_t> allocations;  // Also counts frees, registrations and unregistrations.
  std::atomic<std::uint64_t> pinned_bytes;
  std::atomic<std::uint64_t> file_bytes;
};

}  // namespace tiffin::test

extern "C" tiffin::test::FakeCuda* tiffin_fake_cuda();
// Makes the fake treat this memory as a GPU's. With 0 bytes, it removes the range at `start`.
extern "C" void tiffin_fake_device_memory(std::uintptr_t start, std::size_t bytes);

// What a test can see and set in the fake CUDA.
#pragma once

#include <atomic>
#include <cstdint>

namespace tiffin::test {

// The fake's devices.
inline constexpr int kSoundGpu = 0;
inline constexpr int kLossyGpu = 1;  // Its kernels skip a thread.
inline constexpr int kAbsentGpu = 2;

// Each field is 8 bytes, for Python's ctypes.
struct FakeCuda {
  std::atomic<std::uint64_t> busy_stream;  // Events on it do not pass while it is named here.
  std::atomic<std::uint64_t> launches_allowed{UINT64_MAX};  // Later ones wait.
  std::atomic<std::uint64_t> refuses_batches;
  std::atomic<std::uint64_t> refuses_files;
  std::atomic<std::uint64_t> launches;
  std::atomic<std::uint64_t> batches;
  std::atomic<std::uint64_t> pinned_bytes;
  std::atomic<std::uint64_t> file_bytes;
};

}  // namespace tiffin::test

extern "C" tiffin::test::FakeCuda* tiffin_fake_cuda();

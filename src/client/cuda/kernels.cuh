// The CUDA kernels for copies, RoPE and checksums. No thread waits for another, so the tests can
// run the threads one by one on a CPU.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "client/gpu/driver.h"

namespace tiffin::cuda {

struct alignas(16) Vector {
  std::uint64_t halves[2];
};

inline constexpr unsigned kWarpThreads = 32;
// One such block fills a multiprocessor, so the number of blocks bounds how many a kernel occupies.
inline constexpr unsigned kBlockThreads = 1024;
// A few multiprocessors can saturate PCIe only if each thread has several loads in flight.
inline constexpr unsigned kLoadsInFlight = 8;
inline constexpr std::size_t kBytesInFlight = kLoadsInFlight * sizeof(Vector);

// This thread is number `lane` of the `width` that share the copy.
template <class Word, bool kIsStrided>
__device__ void copy_words(const kernels::Copy& copy, unsigned lane, unsigned width) {
  // Strided addresses need registers of their own.
  constexpr unsigned kDepth = kIsStrided ? kLoadsInFlight / 2 : kLoadsInFlight;
  // A plan has no copy of more than 256 KiB.
  const auto per_run = static_cast<unsigned>(copy.run_bytes / sizeof(Word));
  const unsigned words = per_run * static_cast<unsigned>(copy.runs);
  const auto offset = [&](unsigned word, std::ptrdiff_t stride) {
    const unsigned run = kIsStrided ? word / per_run : 0;
    return (run * stride) + static_cast<std::ptrdiff_t>((word - (run * per_run)) * sizeof(Word));
  };
  for (unsigned first = lane; first < words; first += kDepth * width) {
    Word loaded[kDepth] = {};
    for (unsigned step = 0; step < kDepth; ++step) {
      if (const unsigned word = first + (step * width); word < words)
        loaded[step] =
            *reinterpret_cast<const Word*>(copy.source + offset(word, copy.source_stride));
    }
    for (unsigned step = 0; step < kDepth; ++step) {
      if (const unsigned word = first + (step * width); word < words)
        *reinterpret_cast<Word*>(copy.target + offset(word, copy.target_stride)) = loaded[step];
    }
  }
}

// The alignment halves the loads, each of which crosses PCIe if the list is on the host.
struct alignas(sizeof(Vector)) AlignedCopy {
  kernels::Copy copy;
};
static_assert(sizeof(AlignedCopy) == sizeof(kernels::Copy));

// Each group of `width` threads takes whole copies.
__global__ void __launch_bounds__(kBlockThreads)
    gather(const kernels::Copy* copies, std::size_t count, unsigned width) {
  const unsigned thread = (blockIdx.x * blockDim.x) + threadIdx.x;
  const unsigned lane = thread % width;
  for (std::size_t i = thread / width; i < count; i += gridDim.x * blockDim.x / width) {
    const AlignedCopy entry = reinterpret_cast<const AlignedCopy*>(copies)[i];
    const kernels::Copy& copy = entry.copy;
    const std::uintptr_t strides =
        copy.runs == 1 ? 0 : static_cast<std::uintptr_t>(copy.target_stride | copy.source_stride);
    const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(copy.target) |
                                reinterpret_cast<std::uintptr_t>(copy.source) | copy.run_bytes |
                                strides;
    if (bits % sizeof(Vector) == 0 && copy.runs == 1) {
      copy_words<Vector, false>(copy, lane, width);
    } else if (bits % sizeof(Vector) == 0) {
      copy_words<Vector, true>(copy, lane, width);
    } else if (bits % sizeof(std::uint32_t) == 0) {
      copy_words<std::uint32_t, true>(copy, lane, width);
    } else {
      copy_words<std::uint8_t, true>(copy, lane, width);
    }
  }
}

// Each block of threads takes whole rotations, and each thread a pair.
__global__ void __launch_bounds__(kBlockThreads)
    rotate(const kernels::Rotation* rotations, std::size_t count) {
  for (std::size_t i = blockIdx.x; i < count; i += gridDim.x) {
    const kernels::Rotation rotation = rotations[i];
    const kernels::Copy& rows = rotation.rows;
    const std::size_t before = rotation.start * kernels::bytes_of(rotation.dtype);
    const std::size_t pairs = rotation.size / 2;
    for (std::size_t item = threadIdx.x; item < pairs * rows.runs; item += blockDim.x) {
      const auto row = static_cast<std::ptrdiff_t>(item / pairs);
      kernels::rotate_pair(rotation, rows.target + before + (row * rows.target_stride),
                           rows.source + before + (row * rows.source_stride),
                           rotation.cos_sin_cache + (row * 2 * rotation.size), item % pairs);
    }
  }
}

struct Secret {
  std::uint8_t bytes[gpu::Xxh3State::kSecretBytes];
};

__device__ inline std::uint64_t unaligned_word(const void* bytes) {
  std::uint64_t word = 0;
  memcpy(&word, bytes, sizeof word);
  return word;
}

__device__ inline std::uint64_t mix_lane(std::uint64_t own, std::uint64_t neighbour,
                                         std::uint64_t key) {
  const std::uint64_t keyed = own ^ key;
  return neighbour + ((keyed & 0xffffffff) * (keyed >> 32U));
}

// Runs one thread for each lane of each checksum. A lane does not depend on the other lanes.
__global__ void accumulate(gpu::Xxh3State* checksums, std::size_t count, Secret secret) {
  constexpr std::size_t kLanes = gpu::Xxh3State::kLanes;
  constexpr std::size_t kStripeBytes = 8 * kLanes;
  constexpr std::size_t kStripesPerBlock = (gpu::Xxh3State::kSecretBytes - kStripeBytes) / 8;
  constexpr std::uint64_t kPrime = 0x9e3779b1;
  const std::size_t thread = (std::size_t{blockIdx.x} * blockDim.x) + threadIdx.x;
  if (thread >= count * kLanes) return;
  gpu::Xxh3State& checksum = checksums[thread / kLanes];
  const std::size_t lane = thread % kLanes;
  const std::size_t bytes = checksum.bytes;
  const auto* words = reinterpret_cast<const std::uint64_t*>(checksum.value);
  const std::byte* const last = checksum.value + bytes - kStripeBytes;

  std::uint64_t keys[kStripesPerBlock + 1];
  for (std::size_t i = 0; i <= kStripesPerBlock; ++i)
    keys[i] = unaligned_word(&secret.bytes[8 * (i + lane)]);
  std::uint64_t total = checksum.lanes[lane];
  std::size_t stripes = (bytes - 1) / kStripeBytes;
  for (; stripes >= kStripesPerBlock; stripes -= kStripesPerBlock) {
    for (std::size_t i = 0; i < kStripesPerBlock; ++i, words += kLanes) {
      total += mix_lane(words[lane], words[lane ^ 1U], keys[i]);
    }
    total = (total ^ (total >> 47U) ^ keys[kStripesPerBlock]) * kPrime;
  }
  for (std::size_t i = 0; i < stripes; ++i, words += kLanes) {
    total += mix_lane(words[lane], words[lane ^ 1U], keys[i]);
  }
  constexpr std::size_t kLastKey = gpu::Xxh3State::kSecretBytes - kStripeBytes - 7;
  checksum.lanes[lane] =
      total + mix_lane(unaligned_word(last + (8 * lane)), unaligned_word(last + (8 * (lane ^ 1U))),
                       unaligned_word(&secret.bytes[kLastKey + (8 * lane)]));
}

}  // namespace tiffin::cuda

#include "util/kernels/non_temporal.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "util/kernels/non_temporal.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tiffin::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Copies the first half of the cache lines with non-temporal stores, interleaved with ordinary
// stores for the second half. Returns the bytes copied, which leaves out an odd last line.
template <class Tag>
HWY_INLINE std::size_t copy_halves(Tag tag, std::uint8_t* to, const std::uint8_t* from,
                                   std::size_t bytes) {
  constexpr std::size_t kPrefetchBytes = 1024;
  constexpr int kIntoL2Cache = 2;
  const std::size_t half = bytes / (2 * kCacheLineBytes) * kCacheLineBytes;
  for (std::size_t offset = 0; offset < half; offset += hn::Lanes(tag)) {
    if (const std::size_t ahead = offset + kPrefetchBytes; ahead < half) {
      __builtin_prefetch(from + ahead, 0, kIntoL2Cache);
      __builtin_prefetch(from + half + ahead, 0, kIntoL2Cache);
      __builtin_prefetch(to + half + ahead, 0, kIntoL2Cache);
    }
    hn::Stream(hn::LoadU(tag, from + offset), tag, to + offset);
    hn::Store(hn::LoadU(tag, from + half + offset), tag, to + half + offset);
  }
  return 2 * half;
}

// The CPU prefetches each sequential stream only a little ahead, so one stream leaves a core
// waiting for memory. Taking turns between several keeps more reads in flight.
constexpr std::size_t kStreams = 4;
constexpr std::size_t kTurnBytes = 512;
// Shorter streams would share their 4 KiB pages, within which the CPU follows only one.
constexpr std::size_t kMinStreamBytes = 4096;

struct Stream {
  std::uint8_t* to;  // Aligned to a cache line.
  const std::uint8_t* from;
};

// Copies `bytes`, which are whole cache lines, in each stream.
HWY_INLINE void copy_streams(const std::array<Stream, kStreams>& streams, std::size_t bytes) {
  const hn::CappedTag<std::uint8_t, kCacheLineBytes> tag;
  for (std::size_t start = 0; start < bytes; start += kTurnBytes) {
    const std::size_t end = std::min(bytes, start + kTurnBytes);
    for (const auto [to, from] : streams) {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
      static_cast<void>(tag);
      std::memcpy(to + start, from + start, end - start);
#else
      HWY_UNROLL(4)
      for (std::size_t offset = start; offset < end; offset += hn::Lanes(tag))
        hn::Stream(hn::LoadU(tag, from + offset), tag, to + offset);
#endif
    }
  }
}

// Copies most of a long run as several streams, and returns the bytes copied.
HWY_INLINE std::size_t copy_as_streams(std::uint8_t* to, const std::uint8_t* from,
                                       std::size_t bytes) {
  const std::size_t share = bytes / kStreams / kCacheLineBytes * kCacheLineBytes;
  if (share < kMinStreamBytes) return 0;
  std::array<Stream, kStreams> streams{};
  for (std::size_t i = 0; i < kStreams; ++i) streams[i] = {to + (i * share), from + (i * share)};
  copy_streams(streams, share);
  return kStreams * share;
}

// Only whole, aligned cache lines get non-temporal stores. The unaligned ends go through the cache.
template <bool kHalved>
HWY_INLINE void copy_run(std::byte* target, const std::byte* source, std::size_t bytes) {
  const hn::CappedTag<std::uint8_t, kCacheLineBytes> tag;
  const std::size_t head =
      std::min(bytes, -reinterpret_cast<std::uintptr_t>(target) % kCacheLineBytes);
  const std::size_t end = bytes - ((bytes - head) % kCacheLineBytes);
  if (head > 0) std::memcpy(target, source, head);
  auto* const to = reinterpret_cast<std::uint8_t*>(target);
  const auto* const from = reinterpret_cast<const std::uint8_t*>(source);
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  static_cast<void>(tag);
  std::memcpy(to + head, from + head, end - head);
#else
  const std::size_t done = kHalved ? copy_halves(tag, to + head, from + head, end - head)
                                   : copy_as_streams(to + head, from + head, end - head);
  HWY_UNROLL(4)
  for (std::size_t offset = head + done; offset < end; offset += hn::Lanes(tag)) {
    hn::Stream(hn::LoadU(tag, from + offset), tag, to + offset);
  }
#endif
  if (end < bytes) std::memcpy(target + end, source + end, bytes - end);
}

template <bool kHalved>
HWY_INLINE void copy_each_run(const Copy& copy) {
  for (std::ptrdiff_t run = 0; run < static_cast<std::ptrdiff_t>(copy.runs); ++run) {
    copy_run<kHalved>(copy.target + (run * copy.target_stride),
                      copy.source + (run * copy.source_stride), copy.run_bytes);
  }
}

// Whether the first copies can be one stream each: they have one shape, and fill whole cache lines.
HWY_INLINE bool starts_with_streams(std::span<const Copy> copies) {
  if (copies.size() < kStreams || copies[0].run_bytes < kMinNonTemporalRunBytes) return false;
  std::uintptr_t bits = copies[0].run_bytes;
  for (const Copy& copy : copies.first(kStreams)) {
    if (copy.run_bytes != copies[0].run_bytes || copy.runs != copies[0].runs) return false;
    bits |= reinterpret_cast<std::uintptr_t>(copy.target) |
            (copy.runs > 1 ? static_cast<std::uintptr_t>(copy.target_stride) : 0);
  }
  return bits % kCacheLineBytes == 0;
}

std::size_t copy_whole_runs(std::span<const Copy> copies) {
  if (!starts_with_streams(copies)) {
    copy_each_run<false>(copies[0]);
    return 1;
  }
  for (std::ptrdiff_t run = 0; run < static_cast<std::ptrdiff_t>(copies[0].runs); ++run) {
    std::array<Stream, kStreams> streams{};
    for (std::size_t i = 0; i < kStreams; ++i) {
      const Copy& copy = copies[i];
      streams[i] = {
          reinterpret_cast<std::uint8_t*>(copy.target + (run * copy.target_stride)),
          reinterpret_cast<const std::uint8_t*>(copy.source + (run * copy.source_stride))};
    }
    copy_streams(streams, copies[0].run_bytes);
  }
  return kStreams;
}

std::size_t copy_halved_runs(std::span<const Copy> copies) {
  copy_each_run<true>(copies[0]);
  return 1;
}

}  // namespace tiffin::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tiffin::kernels {
namespace {

struct Kernel {
  std::string_view name;
  std::int64_t target;
  std::size_t (*run)(std::span<const Copy>);
};

// On these CPUs, a non-temporal store occupies one of a core's few fill buffers for so long that
// the core cannot use the memory's bandwidth. Ordinary stores also use the L2 cache's buffers.
bool has_slow_non_temporal_stores() {
#ifdef __x86_64__
  return __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
         __builtin_cpu_is("cooperlake");
#else
  return false;
#endif
}

// Highway's own dispatch is not used, because other libraries in the process share its choice.
const std::vector<Kernel>& kernels() {
  static const auto* const usable = [] {
    auto* all = new std::vector<Kernel>{
        {"avx512", HWY_AVX3, HWY_CHOOSE_AVX3(copy_whole_runs)},
        {"avx512_halved", HWY_AVX3, HWY_CHOOSE_AVX3(copy_halved_runs)},
        {"avx2", HWY_AVX2, HWY_CHOOSE_AVX2(copy_whole_runs)},
        {"sse4", HWY_SSE4, HWY_CHOOSE_SSE4(copy_whole_runs)},
        {"neon", HWY_NEON, HWY_CHOOSE_NEON(copy_whole_runs)},
    };
    if (has_slow_non_temporal_stores()) std::swap((*all)[0], (*all)[1]);
    std::erase_if(*all, [supported = hwy::SupportedTargets()](const Kernel& kernel) {
      return kernel.run == nullptr || (kernel.target & supported) == 0;
    });
    all->push_back({"scalar", HWY_SCALAR, HWY_CHOOSE_FALLBACK(copy_whole_runs)});
    return all;
  }();
  return *usable;
}

std::atomic<std::size_t> chosen = 0;

}  // namespace

std::size_t copy_non_temporal(std::span<const Copy> copies) {
  return kernels()[chosen.load(std::memory_order_relaxed)].run(copies);
}

void fence_non_temporal() { hwy::FlushStream(); }

void tiffin_stream_runs(std::byte* const* targets, const std::byte* const* sources,
                        std::size_t runs, std::size_t run_bytes) {
  std::array<Copy, 64> batch{};
  for (std::size_t first = 0; first < runs; first += batch.size()) {
    const std::size_t count = std::min(batch.size(), runs - first);
    for (std::size_t i = 0; i < count; ++i)
      batch[i] = {targets[first + i], sources[first + i], run_bytes, 1, 0, 0};
    for (std::size_t done = 0; done < count;)
      done += copy_non_temporal(std::span(batch).subspan(done, count - done));
  }
  fence_non_temporal();
}

std::string_view instruction_set() { return kernels()[chosen].name; }

std::int64_t highway_target() { return kernels()[chosen].target; }

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> names;
  for (const Kernel& kernel : kernels()) names.push_back(kernel.name);
  return names;
}

bool use_instruction_set(std::string_view name) {
  const auto found = std::ranges::find(kernels(), name, &Kernel::name);
  if (found == kernels().end()) return false;
  chosen = static_cast<std::size_t>(found - kernels().begin());
  return true;
}

}  // namespace tiffin::kernels
#endif

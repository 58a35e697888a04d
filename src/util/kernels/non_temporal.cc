#include "util/kernels/non_temporal.h"

#include <algorithm>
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
  const std::size_t done = kHalved ? copy_halves(tag, to + head, from + head, end - head) : 0;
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

void copy_whole_runs(const Copy& copy) { copy_each_run<false>(copy); }
void copy_halved_runs(const Copy& copy) { copy_each_run<true>(copy); }

}  // namespace tiffin::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tiffin::kernels {
namespace {

struct Kernel {
  std::string_view name;
  std::int64_t target;
  void (*run)(const Copy&);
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

void copy_non_temporal(const Copy& copy) {
  kernels()[chosen.load(std::memory_order_relaxed)].run(copy);
}

void fence_non_temporal() { hwy::FlushStream(); }

void tiffin_stream_runs(std::byte* const* targets, const std::byte* const* sources,
                        std::size_t runs, std::size_t run_bytes) {
  for (std::size_t run = 0; run < runs; ++run)
    copy_non_temporal({targets[run], sources[run], run_bytes, 1, 0, 0});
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

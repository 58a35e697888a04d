#include "util/kernels/stream.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "util/kernels/stream.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tiffin::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Streams the first half of the lines while the second goes through the cache, and returns the
// bytes that it has copied: all but an odd line.
template <class Tag>
HWY_INLINE std::size_t copy_halves(Tag tag, std::uint8_t* to, const std::uint8_t* from,
                                   std::size_t bytes) {
  constexpr std::size_t kLeadBytes = 1024;
  constexpr int kIntoSecondLevel = 2;
  const std::size_t half = bytes / (2 * kLineBytes) * kLineBytes;
  for (std::size_t at = 0; at < half; at += hn::Lanes(tag)) {
    if (const std::size_t ahead = at + kLeadBytes; ahead < half) {
      __builtin_prefetch(from + ahead, 0, kIntoSecondLevel);
      __builtin_prefetch(from + half + ahead, 0, kIntoSecondLevel);
      __builtin_prefetch(to + half + ahead, 0, kIntoSecondLevel);
    }
    hn::Stream(hn::LoadU(tag, from + at), tag, to + at);
    hn::Store(hn::LoadU(tag, from + half + at), tag, to + half + at);
  }
  return 2 * half;
}

// Only whole, aligned cache lines are streamed; the ragged ends go through the cache.
template <bool kHalved>
HWY_INLINE void stream_run(std::byte* target, const std::byte* source, std::size_t bytes) {
  const hn::CappedTag<std::uint8_t, kLineBytes> tag;
  const std::size_t head = std::min(bytes, -reinterpret_cast<std::uintptr_t>(target) % kLineBytes);
  const std::size_t end = bytes - ((bytes - head) % kLineBytes);
  if (head > 0) std::memcpy(target, source, head);
  auto* const to = reinterpret_cast<std::uint8_t*>(target);
  const auto* const from = reinterpret_cast<const std::uint8_t*>(source);
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  static_cast<void>(tag);
  std::memcpy(to + head, from + head, end - head);
#else
  const std::size_t done = kHalved ? copy_halves(tag, to + head, from + head, end - head) : 0;
  HWY_UNROLL(4)
  for (std::size_t at = head + done; at < end; at += hn::Lanes(tag)) {
    hn::Stream(hn::LoadU(tag, from + at), tag, to + at);
  }
#endif
  if (end < bytes) std::memcpy(target + end, source + end, bytes - end);
}

template <bool kHalved>
HWY_INLINE void each_run(const Copy& copy) {
  for (std::ptrdiff_t run = 0; run < static_cast<std::ptrdiff_t>(copy.runs); ++run) {
    stream_run<kHalved>(copy.target + (run * copy.target_stride),
                        copy.source + (run * copy.source_stride), copy.run_bytes);
  }
}

void stream_runs(const Copy& copy) { each_run<false>(copy); }
void stream_halves(const Copy& copy) { each_run<true>(copy); }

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

// On these, a streamed line holds one of a core's few fill buffers for so long that a core is far
// from using the memory's bandwidth. Stores through the cache add the second level's buffers.
bool streams_slowly() {
#ifdef __x86_64__
  return __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
         __builtin_cpu_is("cooperlake");
#else
  return false;
#endif
}

// Chosen here and not by Highway's own dispatch, whose choice other libraries in the process share.
const std::vector<Kernel>& kernels() {
  static const auto* const usable = [] {
    auto* all = new std::vector<Kernel>{
        {"avx512", HWY_AVX3, HWY_CHOOSE_AVX3(stream_runs)},
        {"avx512_halved", HWY_AVX3, HWY_CHOOSE_AVX3(stream_halves)},
        {"avx2", HWY_AVX2, HWY_CHOOSE_AVX2(stream_runs)},
        {"sse4", HWY_SSE4, HWY_CHOOSE_SSE4(stream_runs)},
        {"neon", HWY_NEON, HWY_CHOOSE_NEON(stream_runs)},
    };
    if (streams_slowly()) std::swap((*all)[0], (*all)[1]);
    std::erase_if(*all, [supported = hwy::SupportedTargets()](const Kernel& kernel) {
      return kernel.run == nullptr || (kernel.target & supported) == 0;
    });
    all->push_back({"scalar", HWY_SCALAR, HWY_CHOOSE_FALLBACK(stream_runs)});
    return all;
  }();
  return *usable;
}

std::atomic<std::size_t> chosen = 0;

}  // namespace

void stream(const Copy& copy) { kernels()[chosen.load(std::memory_order_relaxed)].run(copy); }

void finish_streams() { hwy::FlushStream(); }

void tiffin_stream_runs(std::byte* const* targets, const std::byte* const* sources,
                        std::size_t runs, std::size_t run_bytes) {
  for (std::size_t run = 0; run < runs; ++run)
    stream({targets[run], sources[run], run_bytes, 1, 0, 0});
  finish_streams();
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

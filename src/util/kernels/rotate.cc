#include "util/kernels/rotate.h"

#include <algorithm>

#include "util/kernels/non_temporal.h"

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "util/kernels/rotate.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

// Only these targets have the fused multiply-add that bit-identical results need.
#undef TIFFIN_HAS_VECTORS
#define TIFFIN_HAS_VECTORS \
  (HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_NEON)

HWY_BEFORE_NAMESPACE();
namespace tiffin::kernels::HWY_NAMESPACE {

#if TIFFIN_HAS_VECTORS
namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Words = hn::Rebind<std::uint32_t, Floats>;
using Halves = hn::Rebind<std::uint16_t, Floats>;
using PairedHalves = hn::Repartition<std::uint16_t, Floats>;
using Float16s = hn::Rebind<hwy::float16_t, Floats>;

template <DType kDType>
HWY_INLINE hn::Vec<Floats> load_elements(const std::byte* row, std::size_t i) {
  if constexpr (kDType == DType::kFloat32) {
    return hn::LoadU(Floats(), reinterpret_cast<const float*>(row) + i);
  } else {
    const auto bits = hn::LoadU(Halves(), reinterpret_cast<const std::uint16_t*>(row) + i);
    if constexpr (kDType == DType::kFloat16)
      return hn::PromoteTo(Floats(), hn::BitCast(Float16s(), bits));
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), bits)));
  }
}

template <bool kNonTemporal, class Tag>
HWY_INLINE void store_lanes(Tag tag, hn::Vec<Tag> lanes, std::byte* row, std::size_t i) {
  auto* const target = reinterpret_cast<hn::TFromD<Tag>*>(row) + i;
  if constexpr (kNonTemporal) {
    hn::Stream(lanes, tag, target);
  } else {
    hn::StoreU(lanes, tag, target);
  }
}

// Leaves the nearest bfloat16 in each word's upper half. Highway's own conversion truncates.
HWY_INLINE hn::Vec<PairedHalves> rounded_words(hn::Vec<Floats> values) {
  const auto bits = hn::BitCast(Words(), values);
  const auto is_odd = hn::TestBit(bits, hn::Set(Words(), 0x10000));
  const auto half = hn::IfThenElse(is_odd, hn::Set(Words(), 0x8000), hn::Set(Words(), 0x7fff));
  return hn::BitCast(PairedHalves(), hn::Add(bits, half));
}

// Stores two vectors at once, which with 16-bit elements makes one full-width store.
template <DType kDType, bool kNonTemporal>
HWY_INLINE void store_elements(std::byte* row, std::size_t i, hn::Vec<Floats> low,
                               hn::Vec<Floats> high) {
  const PairedHalves both;
  if constexpr (kDType == DType::kFloat32) {
    store_lanes<kNonTemporal>(Floats(), low, row, i);
    store_lanes<kNonTemporal>(Floats(), high, row, i + hn::Lanes(Floats()));
  } else if constexpr (kDType == DType::kFloat16) {
    const auto halves = hn::Combine(both, hn::BitCast(Halves(), hn::DemoteTo(Float16s(), high)),
                                    hn::BitCast(Halves(), hn::DemoteTo(Float16s(), low)));
    store_lanes<kNonTemporal>(both, halves, row, i);
  } else {
    store_lanes<kNonTemporal>(both, hn::ConcatOdd(both, rounded_words(high), rounded_words(low)),
                              row, i);
  }
}

// `width` is the number of elements that the loop covers: all if interleaved, and otherwise half.
template <DType kDType, bool kNonTemporal, bool kInterleaved>
HWY_INLINE void rotate_row(std::size_t width, std::byte* target, const std::byte* source,
                           const float* cosines, const float* sines) {
  constexpr std::ptrdiff_t kPrefetchBytes = 4096;
  const std::size_t lanes = hn::Lanes(Floats());
  for (std::size_t next = 0; next < width; next += 2 * lanes) {
    // A last step may overlap the one before, and writes the same bits there.
    const std::size_t i = kNonTemporal ? next : std::min(next, width - (2 * lanes));
    const auto load = [&](std::size_t from) HWY_ATTR {
      __builtin_prefetch(source + kPrefetchBytes + (from * bytes_of(kDType)));
      return load_elements<kDType>(source, from);
    };
    const auto x0 = load(i);
    const auto x1 = load(i + lanes);
    const auto y0 = kInterleaved ? hn::Reverse2(Floats(), x0) : load(width + i);
    const auto y1 = kInterleaved ? hn::Reverse2(Floats(), x1) : load(width + i + lanes);
    const auto cos0 = hn::LoadU(Floats(), cosines + i);
    const auto cos1 = hn::LoadU(Floats(), cosines + i + lanes);
    const auto sin0 = hn::LoadU(Floats(), sines + i);
    const auto sin1 = hn::LoadU(Floats(), sines + i + lanes);
    store_elements<kDType, kNonTemporal>(target, i, hn::MulAdd(x0, cos0, hn::Mul(y0, sin0)),
                                         hn::MulAdd(x1, cos1, hn::Mul(y1, sin1)));
    if constexpr (kInterleaved) continue;
    store_elements<kDType, kNonTemporal>(target, width + i, hn::MulSub(y0, cos0, hn::Mul(x0, sin0)),
                                         hn::MulSub(y1, cos1, hn::Mul(x1, sin1)));
  }
}
#endif

// `rotation` is passed by value and the loop makes no call, so that no store to the stack comes
// between the non-temporal stores.
template <class RotateRow>
HWY_INLINE void for_each_row(const Rotation rotation, RotateRow rotate_one) {
  const std::size_t before = rotation.start * bytes_of(rotation.dtype);
  std::ptrdiff_t target = 0;
  std::ptrdiff_t source = 0;
  const float* cos_sin = rotation.cos_sin_cache;
  for (std::size_t left = rotation.rows.runs; left > 0; --left) {
    rotate_one(rotation.rows.target + before + target, rotation.rows.source + before + source,
               cos_sin);
    target += rotation.rows.target_stride;
    source += rotation.rows.source_stride;
    cos_sin += std::size_t{2} * rotation.size;
  }
}

template <DType kDType, bool kNonTemporal>
HWY_INLINE void rotate_rows_of(const Rotation& rotation) {
#if TIFFIN_HAS_VECTORS
  const std::size_t size = rotation.size;
  if (rotation.interleaved && size >= 2 * hn::Lanes(Floats())) {
    for_each_row(rotation, [=](auto* target, auto* source, auto* cos_sin) HWY_ATTR {
      rotate_row<kDType, kNonTemporal, true>(size, target, source, cos_sin, cos_sin + size);
    });
    return;
  }
  if (size >= 4 * hn::Lanes(Floats())) {
    for_each_row(rotation, [=](auto* target, auto* source, auto* cos_sin) HWY_ATTR {
      rotate_row<kDType, kNonTemporal, false>(size / 2, target, source, cos_sin, cos_sin + size);
    });
    return;
  }
#endif
  for_each_row(rotation, [&](auto* target, auto* source, auto* cos_sin) HWY_ATTR {
    for (std::size_t pair = 0; pair < rotation.size / 2; ++pair)
      rotate_pair(rotation, target, source, cos_sin, pair);
  });
}

template <bool kNonTemporal>
HWY_INLINE void dispatch_dtype(const Rotation& rotation) {
  switch (rotation.dtype) {
    case DType::kFloat32:
      rotate_rows_of<DType::kFloat32, kNonTemporal>(rotation);
      break;
    case DType::kFloat16:
      rotate_rows_of<DType::kFloat16, kNonTemporal>(rotation);
      break;
    case DType::kBfloat16:
      rotate_rows_of<DType::kBfloat16, kNonTemporal>(rotation);
  }
}

void rotate_rows(const Rotation& rotation, bool non_temporal) {
  non_temporal ? dispatch_dtype<true>(rotation) : dispatch_dtype<false>(rotation);
}

}  // namespace tiffin::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tiffin::kernels {
namespace {

using RotateRows = void (*)(const Rotation&, bool);

RotateRows chosen_kernel() {
  const std::pair<std::int64_t, RotateRows> all[] = {{HWY_AVX3, HWY_CHOOSE_AVX3(rotate_rows)},
                                                     {HWY_AVX2, HWY_CHOOSE_AVX2(rotate_rows)},
                                                     {HWY_NEON, HWY_CHOOSE_NEON(rotate_rows)}};
  for (const auto& [target, kernel] : all) {
    if (target == highway_target()) return kernel;
  }
  return HWY_CHOOSE_FALLBACK(rotate_rows);
}

}  // namespace

void rotate(const Rotation& rotation, bool non_temporal) {
  // Non-temporal stores need whole, aligned cache lines, and a step has up to 32 elements.
  const Copy& rows = rotation.rows;
  const std::size_t width = rotation.interleaved ? rotation.size : rotation.size / 2;
  const std::size_t edges = reinterpret_cast<std::uintptr_t>(rows.target) |
                            static_cast<std::size_t>(rows.target_stride) |
                            (rotation.start * bytes_of(rotation.dtype)) | (width * 2);
  chosen_kernel()(rotation, non_temporal && edges % kCacheLineBytes == 0);
}

}  // namespace tiffin::kernels
#endif

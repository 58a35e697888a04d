#include "kernels/rotate.h"

#include <algorithm>

#include "kernels/stream.h"

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/rotate.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

// Those with a fused multiply-add, which the same bits everywhere need.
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
using Float16s = hn::Rebind<hwy::float16_t, Floats>;

template <Real kReal>
HWY_INLINE hn::Vec<Floats> load_reals(const std::byte* row, std::size_t at) {
  if constexpr (kReal == Real::kFloat32) {
    return hn::LoadU(Floats(), reinterpret_cast<const float*>(row) + at);
  } else {
    const auto bits = hn::LoadU(Halves(), reinterpret_cast<const std::uint16_t*>(row) + at);
    if constexpr (kReal == Real::kFloat16)
      return hn::PromoteTo(Floats(), hn::BitCast(Float16s(), bits));
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), bits)));
  }
}

template <Real kReal>
HWY_INLINE void store_reals(std::byte* row, std::size_t at, hn::Vec<Floats> values) {
  auto* const halves = reinterpret_cast<std::uint16_t*>(row);
  if constexpr (kReal == Real::kFloat32) {
    hn::StoreU(values, Floats(), reinterpret_cast<float*>(row) + at);
  } else if constexpr (kReal == Real::kFloat16) {
    hn::StoreU(hn::BitCast(Halves(), hn::DemoteTo(Float16s(), values)), Halves(), halves + at);
  } else {
    // Highway's own conversion truncates.
    const auto bits = hn::BitCast(Words(), values);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
    const auto nearest = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(Words(), 0x7fff)), odd));
    hn::StoreU(hn::TruncateTo(Halves(), nearest), Halves(), halves + at);
  }
}
#endif

// Returns how many pairs it has turned.
template <Real kReal>
HWY_INLINE std::size_t turn_vectors([[maybe_unused]] const Rotation& rotation,
                                    [[maybe_unused]] std::byte* target,
                                    [[maybe_unused]] const std::byte* source,
                                    [[maybe_unused]] const float* turns) {
#if TIFFIN_HAS_VECTORS
  const std::size_t lanes = hn::Lanes(Floats());
  const std::size_t size = rotation.size;
  std::size_t at = 0;
  if (rotation.interleaved) {
    for (; at + lanes <= size; at += lanes) {
      const auto own = load_reals<kReal>(source, at);
      const auto cross =
          hn::Mul(hn::Reverse2(Floats(), own), hn::LoadU(Floats(), turns + size + at));
      store_reals<kReal>(target, at, hn::MulAdd(own, hn::LoadU(Floats(), turns + at), cross));
    }
    return at / 2;
  }
  for (const std::size_t half = size / 2; at + lanes <= half; at += lanes) {
    const auto x = load_reals<kReal>(source, at);
    const auto y = load_reals<kReal>(source, half + at);
    const auto cosines = hn::LoadU(Floats(), turns + at);
    const auto negated = hn::LoadU(Floats(), turns + size + at);
    store_reals<kReal>(target, at, hn::MulAdd(x, cosines, hn::Mul(y, negated)));
    store_reals<kReal>(target, half + at, hn::MulAdd(y, cosines, hn::Mul(x, hn::Neg(negated))));
  }
  return at;
#else
  return 0;
#endif
}

// By value, so that the stores cannot be taken to change it.
template <Real kReal>
HWY_INLINE void turn_rows_of(const Rotation rotation) {
  constexpr std::ptrdiff_t kLeadBytes = 2048;
  const std::size_t before = rotation.start * bytes_of(kReal);
  const std::size_t after = before + (rotation.size * bytes_of(kReal));
  const Copy& rows = rotation.rows;
  for (std::ptrdiff_t row = 0; row < static_cast<std::ptrdiff_t>(rows.runs); ++row) {
    std::byte* const target = rows.target + (row * rows.target_stride);
    const std::byte* const source = rows.source + (row * rows.source_stride);
    const float* const turns = rotation.turns + (row * 2 * rotation.size);
    for (std::size_t at = 0; at < rows.run_bytes; at += 64)
      __builtin_prefetch(source + kLeadBytes + at);
    if (before > 0) std::memcpy(target, source, before);
    std::size_t pair = turn_vectors<kReal>(rotation, target + before, source + before, turns);
    for (; pair < rotation.size / 2; ++pair)
      turn_pair(rotation, target + before, source + before, turns, pair);
    if (after < rows.run_bytes) std::memcpy(target + after, source + after, rows.run_bytes - after);
  }
}

void turn_rows(const Rotation& rotation) {
  switch (rotation.real) {
    case Real::kFloat32:
      turn_rows_of<Real::kFloat32>(rotation);
      break;
    case Real::kFloat16:
      turn_rows_of<Real::kFloat16>(rotation);
      break;
    case Real::kBfloat16:
      turn_rows_of<Real::kBfloat16>(rotation);
  }
}

}  // namespace tiffin::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tiffin::kernels {
namespace {

using TurnRows = void (*)(const Rotation&);

TurnRows chosen_kernel() {
  const std::pair<std::int64_t, TurnRows> all[] = {{HWY_AVX3, HWY_CHOOSE_AVX3(turn_rows)},
                                                   {HWY_AVX2, HWY_CHOOSE_AVX2(turn_rows)},
                                                   {HWY_NEON, HWY_CHOOSE_NEON(turn_rows)}};
  for (const auto& [target, kernel] : all) {
    if (target == highway_target()) return kernel;
  }
  return HWY_CHOOSE_FALLBACK(turn_rows);
}

}  // namespace

void rotate(const Rotation& rotation, bool streaming) {
  const TurnRows turn_rows = chosen_kernel();
  const Copy& rows = rotation.rows;
  const auto row_bytes = static_cast<std::ptrdiff_t>(rows.run_bytes);
  const bool is_dense = rows.target_stride == row_bytes;
  if (!streaming || (!is_dense && rows.run_bytes < kStreamFromRunBytes)) {
    turn_rows(rotation);
    return;
  }
  // A few rows at a time go through the first-level cache, from which whole lines can be streamed.
  constexpr std::size_t kStepBytes = 1024;
  alignas(64) std::byte turned[kMaxRotatedRowBytes];
  const std::size_t step = std::max<std::size_t>(1, kStepBytes / rows.run_bytes);
  for (std::size_t row = 0; row < rows.runs; row += step) {
    const std::size_t count = std::min(step, rows.runs - row);
    const auto at = static_cast<std::ptrdiff_t>(row);
    Rotation part = rotation;
    part.rows = {turned,         rows.source + (at * rows.source_stride),
                 rows.run_bytes, count,
                 row_bytes,      rows.source_stride};
    part.turns += row * 2 * rotation.size;
    turn_rows(part);
    stream({rows.target + (at * rows.target_stride), turned,
            is_dense ? count * rows.run_bytes : rows.run_bytes, is_dense ? 1 : count,
            rows.target_stride, row_bytes});
  }
}

}  // namespace tiffin::kernels
#endif

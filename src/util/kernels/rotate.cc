#include "util/kernels/rotate.h"

#include <algorithm>

#include "util/kernels/stream.h"

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "util/kernels/rotate.cc"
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
using TwiceHalves = hn::Repartition<std::uint16_t, Floats>;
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

template <bool kStreaming, class Tag>
HWY_INLINE void store_lanes(Tag tag, hn::Vec<Tag> lanes, std::byte* row, std::size_t at) {
  auto* const target = reinterpret_cast<hn::TFromD<Tag>*>(row) + at;
  if constexpr (kStreaming) {
    hn::Stream(lanes, tag, target);
  } else {
    hn::StoreU(lanes, tag, target);
  }
}

// The nearest bfloat16 is in each word's upper half. Highway's own conversion truncates.
HWY_INLINE hn::Vec<TwiceHalves> rounded_words(hn::Vec<Floats> values) {
  const auto bits = hn::BitCast(Words(), values);
  const auto is_odd = hn::TestBit(bits, hn::Set(Words(), 0x10000));
  const auto half = hn::IfThenElse(is_odd, hn::Set(Words(), 0x8000), hn::Set(Words(), 0x7fff));
  return hn::BitCast(TwiceHalves(), hn::Add(bits, half));
}

// Two vectors at once, which in 16 bits make one whole store.
template <Real kReal, bool kStreaming>
HWY_INLINE void store_reals(std::byte* row, std::size_t at, hn::Vec<Floats> low,
                            hn::Vec<Floats> high) {
  const TwiceHalves both;
  if constexpr (kReal == Real::kFloat32) {
    store_lanes<kStreaming>(Floats(), low, row, at);
    store_lanes<kStreaming>(Floats(), high, row, at + hn::Lanes(Floats()));
  } else if constexpr (kReal == Real::kFloat16) {
    const auto halves = hn::Combine(both, hn::BitCast(Halves(), hn::DemoteTo(Float16s(), high)),
                                    hn::BitCast(Halves(), hn::DemoteTo(Float16s(), low)));
    store_lanes<kStreaming>(both, halves, row, at);
  } else {
    store_lanes<kStreaming>(both, hn::ConcatOdd(both, rounded_words(high), rounded_words(low)), row,
                            at);
  }
}

// `stretch` is the elements that one sweep covers: all if they are interleaved, or else half.
template <Real kReal, bool kStreaming, bool kInterleaved>
HWY_INLINE void turn_row(std::size_t stretch, std::byte* target, const std::byte* source,
                         const float* cosines, const float* sines) {
  constexpr std::ptrdiff_t kLeadBytes = 4096;
  const std::size_t lanes = hn::Lanes(Floats());
  for (std::size_t next = 0; next < stretch; next += 2 * lanes) {
    // A last step may overlap the one before, and writes the same bits there.
    const std::size_t at = kStreaming ? next : std::min(next, stretch - (2 * lanes));
    const auto load = [&](std::size_t from) HWY_ATTR {
      __builtin_prefetch(source + kLeadBytes + (from * bytes_of(kReal)));
      return load_reals<kReal>(source, from);
    };
    const auto x0 = load(at);
    const auto x1 = load(at + lanes);
    const auto y0 = kInterleaved ? hn::Reverse2(Floats(), x0) : load(stretch + at);
    const auto y1 = kInterleaved ? hn::Reverse2(Floats(), x1) : load(stretch + at + lanes);
    const auto cos0 = hn::LoadU(Floats(), cosines + at);
    const auto cos1 = hn::LoadU(Floats(), cosines + at + lanes);
    const auto sin0 = hn::LoadU(Floats(), sines + at);
    const auto sin1 = hn::LoadU(Floats(), sines + at + lanes);
    store_reals<kReal, kStreaming>(target, at, hn::MulAdd(x0, cos0, hn::Mul(y0, sin0)),
                                   hn::MulAdd(x1, cos1, hn::Mul(y1, sin1)));
    if constexpr (kInterleaved) continue;
    store_reals<kReal, kStreaming>(target, stretch + at, hn::MulSub(y0, cos0, hn::Mul(x0, sin0)),
                                   hn::MulSub(y1, cos1, hn::Mul(x1, sin1)));
  }
}
#endif

// By value and with no call inside, so that no store to the stack comes between streamed ones.
template <class TurnRow>
HWY_INLINE void for_each_row(const Rotation rotation, TurnRow turn) {
  const std::size_t before = rotation.start * bytes_of(rotation.real);
  std::ptrdiff_t target = 0;
  std::ptrdiff_t source = 0;
  const float* turns = rotation.turns;
  for (std::size_t left = rotation.rows.runs; left > 0; --left) {
    turn(rotation.rows.target + before + target, rotation.rows.source + before + source, turns);
    target += rotation.rows.target_stride;
    source += rotation.rows.source_stride;
    turns += std::size_t{2} * rotation.size;
  }
}

template <Real kReal, bool kStreaming>
HWY_INLINE void turn_rows_of(const Rotation& rotation) {
#if TIFFIN_HAS_VECTORS
  const std::size_t size = rotation.size;
  if (rotation.interleaved && size >= 2 * hn::Lanes(Floats())) {
    for_each_row(rotation, [=](auto* target, auto* source, auto* turns) HWY_ATTR {
      turn_row<kReal, kStreaming, true>(size, target, source, turns, turns + size);
    });
    return;
  }
  if (size >= 4 * hn::Lanes(Floats())) {
    for_each_row(rotation, [=](auto* target, auto* source, auto* turns) HWY_ATTR {
      turn_row<kReal, kStreaming, false>(size / 2, target, source, turns, turns + size);
    });
    return;
  }
#endif
  for_each_row(rotation, [&](auto* target, auto* source, auto* turns) HWY_ATTR {
    for (std::size_t pair = 0; pair < rotation.size / 2; ++pair)
      turn_pair(rotation, target, source, turns, pair);
  });
}

template <bool kStreaming>
HWY_INLINE void turn_rows_in(const Rotation& rotation) {
  switch (rotation.real) {
    case Real::kFloat32:
      turn_rows_of<Real::kFloat32, kStreaming>(rotation);
      break;
    case Real::kFloat16:
      turn_rows_of<Real::kFloat16, kStreaming>(rotation);
      break;
    case Real::kBfloat16:
      turn_rows_of<Real::kBfloat16, kStreaming>(rotation);
  }
}

void turn_rows(const Rotation& rotation, bool streaming) {
  streaming ? turn_rows_in<true>(rotation) : turn_rows_in<false>(rotation);
}

}  // namespace tiffin::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tiffin::kernels {
namespace {

using TurnRows = void (*)(const Rotation&, bool);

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
  // Only whole, aligned cache lines are streamed, in steps of up to 32 elements.
  const Copy& rows = rotation.rows;
  const std::size_t stretch = rotation.interleaved ? rotation.size : rotation.size / 2;
  const std::size_t edges = reinterpret_cast<std::uintptr_t>(rows.target) |
                            static_cast<std::size_t>(rows.target_stride) |
                            (rotation.start * bytes_of(rotation.real)) | (stretch * 2);
  chosen_kernel()(rotation, streaming && edges % kLineBytes == 0);
}

}  // namespace tiffin::kernels
#endif

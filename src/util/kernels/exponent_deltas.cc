#include "util/kernels/exponent_deltas.h"

#include <algorithm>

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "util/kernels/exponent_deltas.cc"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

#include "util/kernels/dispatch.h"

HWY_BEFORE_NAMESPACE();
namespace tiffin::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;
using Bytes = hn::CappedTag<std::uint8_t, kRowWidthUnit>;

// This difference means that the exponent is among the literals.
constexpr std::uint8_t kEscape = 15;

HWY_INLINE hn::Vec<Bytes> column_maxima(const std::uint8_t* top, std::size_t width) {
  auto maxima = hn::LoadU(Bytes(), top);
  for (std::size_t row = 1; row < kTileRows; ++row)
    maxima = hn::Max(maxima, hn::LoadU(Bytes(), top + (row * width)));
  return maxima;
}

HWY_INLINE hn::Vec<Bytes> deltas_from(hn::Vec<Bytes> maxima, const std::uint8_t* exponents) {
  return hn::Min(hn::Sub(maxima, hn::LoadU(Bytes(), exponents)), hn::Set(Bytes(), kEscape));
}

// In this and the next two, `rows` is a multiple of kTileRows.
std::uint64_t sum_deltas(const std::uint8_t* plane, std::size_t rows, std::size_t width) {
  const hn::Repartition<std::uint64_t, Bytes> words;
  auto total = hn::Zero(words);
  for (std::size_t first = 0; first < rows; first += kTileRows) {
    for (std::size_t column = 0; column < width; column += hn::Lanes(Bytes())) {
      const std::uint8_t* const top = plane + (first * width) + column;
      const auto maxima = column_maxima(top, width);
      auto sums = hn::Zero(Bytes());
      for (std::size_t row = 0; row < kTileRows; ++row)
        sums = hn::Add(sums, deltas_from(maxima, top + (row * width)));
      total = hn::Add(total, hn::SumsOf8(sums));
    }
  }
  return hn::GetLane(hn::SumOfLanes(words, total));
}

void pack_tiles(const std::uint8_t* plane, std::size_t rows, std::size_t width,
                std::uint8_t* deltas, std::uint8_t* all_maxima) {
  for (std::size_t first = 0; first < rows; first += kTileRows, all_maxima += width) {
    for (std::size_t column = 0; column < width; column += hn::Lanes(Bytes())) {
      const auto maxima = column_maxima(plane + (first * width) + column, width);
      hn::StoreU(maxima, Bytes(), all_maxima + column);
      for (std::size_t row = first; row < first + kTileRows; row += 2) {
        const std::uint8_t* const even = plane + (row * width) + column;
        const auto pairs =
            hn::Or(deltas_from(maxima, even), hn::ShiftLeft<4>(deltas_from(maxima, even + width)));
        hn::StoreU(pairs, Bytes(), deltas + (row / 2 * width) + column);
      }
    }
  }
}

void unpack_tiles(const std::uint8_t* deltas, const std::uint8_t* all_maxima, std::size_t rows,
                  std::size_t width, std::uint8_t* plane) {
  for (std::size_t row = 0; row < rows; row += 2, deltas += width, plane += 2 * width) {
    for (std::size_t column = 0; column < width; column += hn::Lanes(Bytes())) {
      const auto maxima = hn::LoadU(Bytes(), all_maxima + (row / kTileRows * width) + column);
      const auto pairs = hn::LoadU(Bytes(), deltas + column);
      hn::StoreU(hn::Sub(maxima, hn::And(pairs, hn::Set(Bytes(), 0x0f))), Bytes(), plane + column);
      hn::StoreU(hn::Sub(maxima, hn::ShiftRight<4>(pairs)), Bytes(), plane + width + column);
    }
  }
}

// Returns the first position from `at` of a byte that has an escape, or else `end`, which is a
// multiple of kRowWidthUnit.
std::size_t find_escape(const std::uint8_t* deltas, std::size_t at, std::size_t end) {
  const auto low = hn::Set(Bytes(), kEscape);
  const auto high = hn::Set(Bytes(), kEscape << 4U);
  const std::size_t lanes = hn::Lanes(Bytes());
  for (std::size_t start = at - (at % lanes); start < end; start += lanes) {
    const auto pairs = hn::LoadU(Bytes(), deltas + start);
    auto escapes = hn::Or(hn::Eq(hn::And(pairs, low), low), hn::Eq(hn::And(pairs, high), high));
    if (hn::AllFalse(Bytes(), escapes)) continue;
    if (start < at) escapes = hn::AndNot(hn::FirstN(Bytes(), at - start), escapes);
    if (const std::intptr_t lane = hn::FindFirstTrue(Bytes(), escapes); lane >= 0)
      return start + static_cast<std::size_t>(lane);
  }
  return end;
}

}  // namespace tiffin::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tiffin::kernels {
namespace {

// Calls `use` with the position in the plane of each escape. Stops and returns false if a call
// does.
template <class Use>
bool for_each_escape(std::span<const std::uint8_t> deltas, std::size_t width, Use use) {
  const auto find = TIFFIN_CHOOSE_KERNEL(find_escape);
  for (std::size_t at = 0; (at = find(deltas.data(), at, deltas.size())) < deltas.size(); ++at) {
    const std::size_t even = (2 * at) - (at % width);
    if (deltas[at] % 16 == HWY_NAMESPACE::kEscape && !use(even)) return false;
    if (deltas[at] / 16 == HWY_NAMESPACE::kEscape && !use(even + width)) return false;
  }
  return true;
}

}  // namespace

std::size_t choose_row_width(std::span<const std::uint8_t> plane) {
  // Normally distributed numbers have a mean difference of about 2 with 8 bits of exponent. It is
  // over 9 for float16, whose top plane includes a part of the mantissa.
  double best_mean = 4;
  std::size_t best_width = 0;
  // The usual sizes of one head, of the heads of one rank, and of an MLA latent.
  for (const std::size_t width : {64U, 128U, 192U, 256U, 384U, 512U, 576U, 1024U}) {
    const std::size_t covered = 2 * delta_bytes(plane.size(), width);
    if (covered == 0) break;
    const std::uint64_t sum =
        TIFFIN_CHOOSE_KERNEL(sum_deltas)(plane.data(), covered / width, width);
    const double mean = static_cast<double>(sum) / static_cast<double>(covered);
    if (mean >= best_mean) continue;
    best_mean = mean;
    best_width = width;
  }
  return best_width;
}

std::optional<std::size_t> encode_deltas(std::span<const std::uint8_t> plane, std::size_t width,
                                         std::uint8_t* deltas, std::span<std::uint8_t> literals) {
  const std::size_t covered = 2 * delta_bytes(plane.size(), width);
  std::size_t count = (covered / kTileRows) + (plane.size() - covered);
  if (count > literals.size()) return std::nullopt;
  TIFFIN_CHOOSE_KERNEL(pack_tiles)(plane.data(), covered / width, width, deltas, literals.data());
  std::ranges::copy(plane.subspan(covered), literals.subspan(covered / kTileRows).begin());
  const bool fits = for_each_escape({deltas, covered / 2}, width, [&](std::size_t position) {
    if (count == literals.size()) return false;
    literals[count++] = plane[position];
    return true;
  });
  return fits ? std::optional(count) : std::nullopt;
}

bool decode_deltas(const std::uint8_t* deltas, std::span<const std::uint8_t> literals,
                   std::size_t width, std::span<std::uint8_t> plane) {
  const std::size_t covered = 2 * delta_bytes(plane.size(), width);
  std::size_t count = (covered / kTileRows) + (plane.size() - covered);
  if (count > literals.size()) return false;
  TIFFIN_CHOOSE_KERNEL(unpack_tiles)(deltas, literals.data(), covered / width, width, plane.data());
  std::ranges::copy(literals.first(count).subspan(covered / kTileRows),
                    plane.subspan(covered).begin());
  const bool has_all = for_each_escape({deltas, covered / 2}, width, [&](std::size_t position) {
    if (count == literals.size()) return false;
    plane[position] = literals[count++];
    return true;
  });
  return has_all && count == literals.size();
}

}  // namespace tiffin::kernels
#endif

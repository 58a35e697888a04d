// Describes a copy that re-applies RoPE to keys, and holds its scalar arithmetic. GPU kernels use
// the same code, and get bit-identical results.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "util/kernels/copy_runs.h"

#ifdef __CUDACC__
#define TIFFIN_ANYWHERE __host__ __device__ inline
#else
#define TIFFIN_ANYWHERE inline
#endif

namespace tiffin::kernels {

enum class Real : std::uint8_t { kFloat32, kFloat16, kBfloat16 };

// Each run of `rows` is one token of one head. Only `size` elements from `start` on are rotated.
struct Rotation {
  Copy rows;
  // For each row, `size` cosines and then `size` sines, one for each element. A pair's first
  // element has the sine negated.
  const float* turns;
  std::uint32_t start;
  std::uint32_t size;
  Real real;
  bool interleaved;  // Pairs are neighbours; otherwise they lie half of `size` apart.
};

TIFFIN_ANYWHERE std::size_t bytes_of(Real real) { return real == Real::kFloat32 ? 4 : 2; }

template <class To, class From>
TIFFIN_ANYWHERE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

TIFFIN_ANYWHERE float from_float16(std::uint32_t half) {
  const std::uint32_t shifted = (half & 0x7fffU) << 13U;
  const std::uint32_t magnitude =
      (half & 0x7c00U) == 0x7c00U ? shifted | 0x7f800000U
                                  : same_bits<std::uint32_t>(same_bits<float>(shifted) * 0x1p112F);
  return same_bits<float>(magnitude | ((half & 0x8000U) << 16U));
}

// Drops `count` bits, rounding to the nearest and to even on a tie.
TIFFIN_ANYWHERE std::uint32_t rounded(std::uint32_t bits, unsigned count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1U)) >> count;
}

TIFFIN_ANYWHERE std::uint32_t to_float16(float value) {
  const std::uint32_t sign = (same_bits<std::uint32_t>(value) >> 16U) & 0x8000U;
  const std::uint32_t magnitude = same_bits<std::uint32_t>(value) & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return sign | 0x7e00U;
  if (magnitude >= 0x47800000U) return sign | 0x7c00U;
  if (magnitude >= 0x38800000U) return sign | rounded(magnitude - 0x38000000U, 13);
  // The last bit of 0.5 has the weight of a subnormal half's last bit, so the addition rounds.
  return sign | (same_bits<std::uint32_t>(same_bits<float>(magnitude) + 0.5F) - 0x3f000000U);
}

TIFFIN_ANYWHERE float read_real(const std::byte* row, std::size_t i, Real real) {
  if (real == Real::kFloat32) return reinterpret_cast<const float*>(row)[i];
  const std::uint32_t bits = reinterpret_cast<const std::uint16_t*>(row)[i];
  return real == Real::kFloat16 ? from_float16(bits) : same_bits<float>(bits << 16U);
}

TIFFIN_ANYWHERE void write_real(std::byte* row, std::size_t i, Real real, float value) {
  if (real == Real::kFloat32) {
    reinterpret_cast<float*>(row)[i] = value;
  } else {
    reinterpret_cast<std::uint16_t*>(row)[i] = static_cast<std::uint16_t>(
        real == Real::kFloat16 ? to_float16(value) : rounded(same_bits<std::uint32_t>(value), 16));
  }
}

// Rotates one pair. `target`, `source` and `cos_sin_cache` point at the rotary part of one row.
TIFFIN_ANYWHERE void turn_pair(const Rotation& rotation, std::byte* target, const std::byte* source,
                               const float* turns, std::size_t pair) {
  const std::size_t first = rotation.interleaved ? 2 * pair : pair;
  const std::size_t second = first + (rotation.interleaved ? 1 : rotation.size / 2);
  const float x = read_real(source, first, rotation.real);
  const float y = read_real(source, second, rotation.real);
  const float* const sines = turns + rotation.size;
  write_real(target, first, rotation.real, fmaf(x, turns[first], y * sines[first]));
  write_real(target, second, rotation.real, fmaf(y, turns[second], x * sines[second]));
}

}  // namespace tiffin::kernels

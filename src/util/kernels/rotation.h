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

enum class DType : std::uint8_t { kFloat32, kFloat16, kBfloat16 };

// Each run of `rows` is one token of one head. Only `size` elements from `start` on are rotated.
struct Rotation {
  Copy rows;
  // For each row, `size` cosines and then `size` sines, one for each element. A pair's first
  // element has the sine negated.
  const float* cos_sin_cache;
  std::uint32_t start;
  std::uint32_t size;
  DType dtype;
  bool interleaved;  // Pairs are neighbours; otherwise they lie half of `size` apart.
};

TIFFIN_ANYWHERE std::size_t bytes_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

template <class To, class From>
TIFFIN_ANYWHERE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

TIFFIN_ANYWHERE float from_float16(std::uint32_t half) {
  const std::uint32_t shifted = (half & 0x7fffU) << 13U;
  const std::uint32_t magnitude =
      (half & 0x7c00U) == 0x7c00U ? shifted | 0x7f800000U
                                  : bit_cast<std::uint32_t>(bit_cast<float>(shifted) * 0x1p112F);
  return bit_cast<float>(magnitude | ((half & 0x8000U) << 16U));
}

// Drops `count` bits, rounding to the nearest and to even on a tie.
TIFFIN_ANYWHERE std::uint32_t round_off_bits(std::uint32_t bits, unsigned count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1U)) >> count;
}

TIFFIN_ANYWHERE std::uint32_t to_float16(float value) {
  const std::uint32_t sign = (bit_cast<std::uint32_t>(value) >> 16U) & 0x8000U;
  const std::uint32_t magnitude = bit_cast<std::uint32_t>(value) & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return sign | 0x7e00U;
  if (magnitude >= 0x47800000U) return sign | 0x7c00U;
  if (magnitude >= 0x38800000U) return sign | round_off_bits(magnitude - 0x38000000U, 13);
  // The last bit of 0.5 has the weight of a subnormal half's last bit, so the addition rounds.
  return sign | (bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U);
}

TIFFIN_ANYWHERE float load_element(const std::byte* row, std::size_t i, DType dtype) {
  if (dtype == DType::kFloat32) return reinterpret_cast<const float*>(row)[i];
  const std::uint32_t bits = reinterpret_cast<const std::uint16_t*>(row)[i];
  return dtype == DType::kFloat16 ? from_float16(bits) : bit_cast<float>(bits << 16U);
}

TIFFIN_ANYWHERE void store_element(std::byte* row, std::size_t i, DType dtype, float value) {
  if (dtype == DType::kFloat32) {
    reinterpret_cast<float*>(row)[i] = value;
  } else {
    reinterpret_cast<std::uint16_t*>(row)[i] = static_cast<std::uint16_t>(
        dtype == DType::kFloat16 ? to_float16(value)
                                 : round_off_bits(bit_cast<std::uint32_t>(value), 16));
  }
}

// Rotates one pair. `target`, `source` and `cos_sin_cache` point at the rotary part of one row.
TIFFIN_ANYWHERE void rotate_pair(const Rotation& rotation, std::byte* target,
                                 const std::byte* source, const float* cos_sin_cache,
                                 std::size_t pair) {
  const std::size_t first = rotation.interleaved ? 2 * pair : pair;
  const std::size_t second = first + (rotation.interleaved ? 1 : rotation.size / 2);
  const float x = load_element(source, first, rotation.dtype);
  const float y = load_element(source, second, rotation.dtype);
  const float* const sines = cos_sin_cache + rotation.size;
  store_element(target, first, rotation.dtype, fmaf(x, cos_sin_cache[first], y * sines[first]));
  store_element(target, second, rotation.dtype, fmaf(y, cos_sin_cache[second], x * sines[second]));
}

}  // namespace tiffin::kernels

// Re-applies RoPE to keys that move to other positions, with the vectors of instruction_set().
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "util/kernels/rotation.h"

namespace tiffin::kernels {

// Returns the Rotation::cos_sin_cache that moves `tokens` tokens from position `from` to `to`.
std::vector<float> make_cos_sin_cache(std::span<const float> frequencies, bool interleaved,
                                      std::uint64_t from, std::uint64_t to, std::size_t tokens);

// Writes only the rotary part. With `non_temporal`, the caller must call fence_non_temporal().
void rotate(const Rotation& rotation, bool non_temporal);

}  // namespace tiffin::kernels

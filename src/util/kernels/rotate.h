// Moves rotary keys to other positions, in the vectors of instruction_set().
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "util/kernels/rotation.h"

namespace tiffin::kernels {

// Rotation::turns for `tokens` that were computed from position `from` on, and go to `to`.
std::vector<float> turns_between(std::span<const float> frequencies, bool interleaved,
                                 std::uint64_t from, std::uint64_t to, std::size_t tokens);

// Writes the rotary part alone. With `streaming`, the caller must finish_streams().
void rotate(const Rotation& rotation, bool streaming);

}  // namespace tiffin::kernels

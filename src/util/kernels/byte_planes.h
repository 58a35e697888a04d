// Splits an array into byte planes, and joins them again. Plane i holds byte i of every element.
//
// The two highest bytes trade one bit: the top plane gets the 8 bits after the sign, which are the
// exponent of a bfloat16 or a float32, and the plane below it gets the sign as its highest bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tiffin::kernels {

// There are 1, 2, 4 or 8 planes, each of `count` bytes.
void split_planes(const std::uint8_t* elements, std::size_t count,
                  std::span<std::uint8_t* const> planes);
void join_planes(std::span<const std::uint8_t* const> planes, std::size_t count,
                 std::uint8_t* elements);

}  // namespace tiffin::kernels

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tiffin::kernels {

// XXH3, 64 bits. It finds damage, not forgery.
std::uint64_t hash(std::span<const std::byte> bytes, std::uint64_t seed);

}  // namespace tiffin::kernels

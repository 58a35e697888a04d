#pragma once

#include <cstdint>
#include <random>

namespace tiffin {

// From the system's entropy, for seeds and for names that must differ between runs.
inline std::uint64_t random_word() {
  std::random_device device;
  return std::uint64_t{device()} << 32U | device();
}

}  // namespace tiffin

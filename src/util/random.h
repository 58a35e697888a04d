// Random numbers from the system's entropy, for seeds and for ids that must differ between runs.
#pragma once

#include <cstdint>
#include <random>

namespace tiffin {

inline std::uint64_t random_uint64() {
  std::random_device device;
  return std::uint64_t{device()} << 32U | device();
}

}  // namespace tiffin

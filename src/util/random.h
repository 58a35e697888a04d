// Random numbers from the Env, for seeds and for ids that must differ between runs.
#pragma once

#include <cstdint>
#include <random>

#include "util/env.h"

namespace tiffin {

inline std::uint64_t random_uint64() {
  if (Env* const env = Env::substitute()) return env->random();
  std::random_device device;
  return std::uint64_t{device()} << 32U | device();
}

}  // namespace tiffin

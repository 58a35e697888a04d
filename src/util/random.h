// Random numbers from the Env, for seeds and for ids that must differ between runs.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <random>

#include "util/env.h"

namespace tiffin {

inline std::uint64_t random_uint64() {
  if (Env* const env = Env::substitute()) return env->random();
  // Constructing a std::random_device executes CPUID, which takes about 50 µs in a virtual machine.
  std::uint64_t value = 0;
  if (::getentropy(&value, sizeof value) != 0) std::abort();  // Only before Linux 3.17.
  return value;
}

}  // namespace tiffin

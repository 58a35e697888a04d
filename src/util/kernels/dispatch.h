// Picks a kernel's version for the instruction set in use, in a file that Highway compiles once for
// each instruction set.
#pragma once

#include <hwy/highway.h>

#include <type_traits>

#include "util/kernels/non_temporal.h"

namespace tiffin::kernels {

// A version that was not compiled is null, and its instruction set is then never in use.
template <class Kernel>
Kernel choose_kernel(Kernel fallback, std::type_identity_t<Kernel> avx512,
                     std::type_identity_t<Kernel> avx2, std::type_identity_t<Kernel> neon) {
  switch (highway_target()) {
    case HWY_AVX3:
      return avx512;
    case HWY_AVX2:
      return avx2;
    case HWY_NEON:
      return neon;
    default:
      return fallback;
  }
}

}  // namespace tiffin::kernels

#define TIFFIN_CHOOSE_KERNEL(name)                                                       \
  choose_kernel(HWY_CHOOSE_FALLBACK(name), HWY_CHOOSE_AVX3(name), HWY_CHOOSE_AVX2(name), \
                HWY_CHOOSE_NEON(name))

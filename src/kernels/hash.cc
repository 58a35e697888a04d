#include "kernels/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace tiffin::kernels {

#ifdef __x86_64__
// In hash_avx2.cc, which alone is compiled for AVX2.
std::uint64_t hash_avx2(const void* bytes, std::size_t size, std::uint64_t seed);
#endif

std::uint64_t hash(std::span<const std::byte> bytes, std::uint64_t seed) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return hash_avx2(bytes.data(), bytes.size(), seed);
#endif
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace tiffin::kernels

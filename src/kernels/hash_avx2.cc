// Uses no inline function of the standard library: the linker could choose this file's AVX2 copy
// of it for callers on any CPU.
#ifdef __x86_64__
#include <cstddef>
#include <cstdint>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace tiffin::kernels {

std::uint64_t hash_avx2(const void* bytes, std::size_t size, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes, size, seed);
}

}  // namespace tiffin::kernels
#endif

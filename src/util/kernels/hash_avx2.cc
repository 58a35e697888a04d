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

void add_to_hash_avx2(void* state, const void* bytes, std::size_t size) {
  XXH3_64bits_update(static_cast<XXH3_state_t*>(state), bytes, size);
}

}  // namespace tiffin::kernels
#endif

#include "util/kernels/hash.h"

#include <new>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace tiffin::kernels {

#ifdef __x86_64__
// In hash_avx2.cc, which alone is compiled for AVX2.
std::uint64_t hash_avx2(const void* bytes, std::size_t size, std::uint64_t seed);
void add_to_hash_avx2(void* state, const void* bytes, std::size_t size);
#endif

std::uint64_t hash(std::span<const std::byte> bytes, std::uint64_t seed) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return hash_avx2(bytes.data(), bytes.size(), seed);
#endif
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

RunningHash::RunningHash() {
  static_assert(sizeof(XXH3_state_t) <= sizeof state_);
  XXH3_64bits_reset(new (state_.data()) XXH3_state_t{});
}

void RunningHash::add(std::span<const std::byte> bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return add_to_hash_avx2(state_.data(), bytes.data(), bytes.size());
  }
#endif
  XXH3_64bits_update(reinterpret_cast<XXH3_state_t*>(state_.data()), bytes.data(), bytes.size());
}

std::uint64_t RunningHash::value() const {
  return XXH3_64bits_digest(reinterpret_cast<const XXH3_state_t*>(state_.data()));
}

}  // namespace tiffin::kernels

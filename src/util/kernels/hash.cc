#include "util/kernels/hash.h"

#include <new>

#define XXH_STATIC_LINKING_ONLY  // Defines XXH3_state_t.
#include <xxhash.h>
#ifdef __x86_64__
// Redirects the calls below to xxHash's *_dispatch functions, which choose vectors at run time.
#include <xxh_x86dispatch.h>
#endif

namespace tiffin::kernels {

std::uint64_t hash(std::span<const std::byte> bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

RunningHash::RunningHash() {
  static_assert(sizeof(XXH3_state_t) <= sizeof state_);
  XXH3_64bits_reset(new (state_.data()) XXH3_state_t{});
}

void RunningHash::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(reinterpret_cast<XXH3_state_t*>(state_.data()), bytes.data(), bytes.size());
}

std::uint64_t RunningHash::value() const {
  return XXH3_64bits_digest(reinterpret_cast<const XXH3_state_t*>(state_.data()));
}

}  // namespace tiffin::kernels

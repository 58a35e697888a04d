#include "storage/store/disk_ghosts.h"

#include <algorithm>

namespace tiffin::store {
namespace {

constexpr std::uint32_t kGhostTagMask = 16383;
constexpr std::uint32_t kGhostEpochMask = 1023;
// A ghost is not kept from this age on, which is well before its stored epoch wraps around.
constexpr std::uint32_t kMaxGhostAge = 512;
constexpr std::uint32_t kMinGhostBuckets = 64;

std::uint32_t ghost_tag_of(std::uint64_t fingerprint) {
  return std::max(1U, static_cast<std::uint32_t>(fingerprint & kGhostTagMask));
}

}  // namespace

void DiskGhosts::fit_to(std::uint32_t stored_blocks) {
  const std::uint64_t wanted = std::max(stored_blocks / 2, kMinGhostBuckets);
  if (wanted < 2 * size_ && size_ < 4 * wanted) return;
  // calloc() maps a large table lazily, so no single call pays for zeroing all of it.
  buckets_.reset(static_cast<Bucket*>(std::calloc(wanted, sizeof(Bucket))));
  size_ = buckets_ ? wanted : 0;
}

void DiskGhosts::add(std::uint64_t fingerprint, const Ghost& ghost, std::uint32_t epoch) {
  if (size_ == 0 || ghost.age >= kMaxGhostAge) return;
  const auto age_of = [epoch](Entry entry) {
    return entry.tag != 0 ? (epoch - entry.epoch) & kGhostEpochMask : UINT32_MAX;
  };
  *std::ranges::max_element(bucket_of(fingerprint), {}, age_of) = {
      ghost_tag_of(fingerprint) & kGhostTagMask, (epoch - ghost.age) & kGhostEpochMask,
      ghost.awaited_class & 63U, ghost.returns & 3U};
}

std::optional<DiskGhosts::Ghost> DiskGhosts::extract(std::uint64_t fingerprint,
                                                     std::uint32_t epoch) {
  if (size_ == 0) return std::nullopt;
  for (Entry& entry : bucket_of(fingerprint)) {
    if (entry.tag != ghost_tag_of(fingerprint)) continue;
    entry.tag = 0;
    const std::uint32_t age = (epoch - entry.epoch) & kGhostEpochMask;
    if (age >= kMaxGhostAge) break;
    return Ghost{age, static_cast<std::uint8_t>(entry.awaited_class),
                 static_cast<std::uint8_t>(entry.returns)};
  }
  return std::nullopt;
}

}  // namespace tiffin::store

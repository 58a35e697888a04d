#include "server/node/sizing.h"

#include <algorithm>

#include "storage/store/store.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::node {
namespace {

constexpr std::uint64_t kMinMemoryBytes = 4 * kKiB;
constexpr std::uint64_t kMinObjects = 64;
constexpr std::uint64_t kMaxObjects = std::uint64_t{1} << 30U;
constexpr std::uint64_t kProcessBytes = 16 * kMiB;  // Code, stacks and socket buffers.
constexpr std::uint64_t kArenaBytesPerPageTableByte = 512;

// Returns enough entries for values of 4 KiB, and up to 16 million for smaller values.
std::uint64_t max_useful_objects(std::uint64_t bytes) {
  // Each block may also need a placeholder for its parent, which doubles the count.
  const std::uint64_t smallest_values = (2 * bytes / kGranuleBytes) + kMinObjects;
  return std::min({smallest_values, std::max(16 * kMiB, bytes / (4 * kKiB)), kMaxObjects});
}

}  // namespace

Result<std::uint32_t> choose_max_objects(const NodeOptions& options,
                                         const memory::Headroom& headroom) {
  const std::uint64_t arena = options.memory_bytes;
  if (arena < kMinMemoryBytes || arena > kMaxValueBytes) {
    return invalid("memory is {}; give {} to {}, with a unit such as 4GiB", format_size(arena),
                   format_size(kMinMemoryBytes), format_size(kMaxValueBytes));
  }
  const bool chosen_by_user = options.max_objects != 0;
  if (chosen_by_user && (options.max_objects < kMinObjects || options.max_objects > kMaxObjects)) {
    return invalid("max-objects is {}; give {} to {}", options.max_objects, kMinObjects,
                   kMaxObjects);
  }

  std::uint64_t all_tiers = arena;
  for (const DiskOptions& disk : options.disks)
    all_tiers += std::min(disk.size_bytes, kMaxValueBytes);
  const std::uint64_t policies =
      1U + (options.disks.empty() ? 0U : 1U) + (options.quotas.empty() ? 0U : 1U);
  const std::uint64_t per_object =
      store::kMaxMetadataBytesPerObject + (policies * store::kMaxPolicyBytesPerObject) +
      (options.disks.empty() ? 0 : store::kMaxDiskMetadataBytesPerObject);
  const std::uint64_t fixed = arena + (arena / kArenaBytesPerPageTableByte) + kProcessBytes;
  const std::uint64_t fewest =
      chosen_by_user ? options.max_objects : std::max(kMinObjects, arena / (64 * kKiB));
  const std::uint64_t needed = fixed + (fewest * per_object);
  if (needed > headroom.bytes) {
    return invalid("a store of {} needs {} with its index, but {}; ask for less memory{}, or {}",
                   format_size(arena), format_size(needed), headroom.limit,
                   chosen_by_user ? " or fewer objects" : "", headroom.remedy);
  }
  // The index may take half of what is left; the rest is for the engine beside it.
  const std::uint64_t affordable = (headroom.bytes - fixed) / 2 / per_object;
  const std::uint64_t most =
      chosen_by_user ? fewest : std::min(max_useful_objects(all_tiers), affordable);
  return static_cast<std::uint32_t>(std::min(std::max(fewest, most), kMaxObjects));
}

}  // namespace tiffin::node

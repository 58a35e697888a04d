// A client's lookups in the shared index. These functions are thread-safe and never block.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "protocol/shm/layout.h"
#include "protocol/shm/reader_table.h"

namespace tiffin::shm {

struct FoundEntry {
  Slot slot = kNoSlot;
  std::uint32_t hash = 0;
  std::uint32_t group = 0;
  LookupResult result = LookupResult::kAbsent;  // As of the lookup.
  std::uint64_t offset = 0;
  std::uint64_t size = 0;

  bool is_on_disk() const { return offset == kOnDisk; }
  explicit operator bool() const { return slot != kNoSlot; }
};

enum class ProbeResult : std::uint8_t {
  kDone,               // `found` has the result, which may be a miss.
  kRetry,              // The node was changing the bucket, or moving the value.
  kTooManyReferences,  // See ReaderTable::kMaxReferences.
};

inline constexpr std::size_t kMaxPreparedKeys = 64;

// Sets the hash in each element of `found`, for at most kMaxPreparedKeys keys. In a large index,
// every step of a probe misses the CPU's cache, so this also prefetches for all the keys at once.
void prepare_probes(const Table& table, Domain domain, std::span<const std::string_view> keys,
                    std::span<FoundEntry> found);

// Always sets the hash in `found`. With `reader_table`, it also adds a reference to a value that is
// found, which makes the value's memory safe to read.
ProbeResult probe(const Table& table, Domain domain, std::string_view key, std::uint32_t hash,
                  ReaderTable* reader_table, FoundEntry& found);

// Whether `found` belongs to a group committed after Header::last_group was `group_at_start`.
inline bool committed_since(const Table& table, const FoundEntry& found,
                            std::uint32_t group_at_start) {
  // Comparing differences keeps this correct when the counter wraps.
  return found.group != 0 &&
         found.group - group_at_start - 1 < table.header().last_group.get() - group_at_start;
}

}  // namespace tiffin::shm

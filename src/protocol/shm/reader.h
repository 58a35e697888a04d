// A client's side of the shared index. For any number of threads; nothing here waits.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "protocol/shm/layout.h"
#include "protocol/shm/reader_table.h"

namespace tiffin::index {

struct Found {
  Slot slot = kNoSlot;
  std::uint32_t hash = 0;
  std::uint32_t group = 0;
  Fate fate = Fate::kAbsent;  // When it was looked for.
  std::uint64_t offset = 0;
  std::uint64_t size = 0;

  bool is_on_disk() const { return offset == kOnDisk; }
  explicit operator bool() const { return slot != kNoSlot; }
};

enum class Probe : std::uint8_t {
  kDone,          // `found` is the answer, which may be "absent".
  kRetry,         // The node was changing the bucket.
  kTooManyHolds,  // See ReaderTable::kMaxHolds.
};

inline constexpr std::size_t kPreparedKeys = 64;

// Sets the hash in each of `found`, for at most kPreparedKeys keys. In a large index every step of
// a probe misses the CPU's cache, so this also takes those steps for all the keys at once.
void prepare_probes(const Table& table, Domain domain, std::span<const std::string_view> keys,
                    std::span<Found> found);

// `found` has the hash in any case. With `holder`, a value that is found is also held there, and
// its memory is safe to read.
Probe probe(const Table& table, Domain domain, std::string_view key, std::uint32_t hash,
            ReaderTable* holder, Found& found);

// True if `found` is part of a group that was committed after last_group read `group_at_start`.
inline bool committed_since(const Table& table, const Found& found, std::uint32_t group_at_start) {
  // The differences keep this right when the counter wraps.
  return found.group != 0 &&
         found.group - group_at_start - 1 < table.header().last_group.get() - group_at_start;
}

}  // namespace tiffin::index

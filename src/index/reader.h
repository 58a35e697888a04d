// A client's side of the shared index. For any number of threads; nothing here waits.
#pragma once

#include <cstdint>
#include <string_view>

#include "index/layout.h"
#include "index/reader_table.h"

namespace tiffin::index {

struct Found {
  Slot slot = kNoSlot;
  std::uint32_t hash = 0;
  std::uint32_t group = 0;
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

// With `holder`, a value that is found is also held there, and its memory is safe to read.
Probe probe(const Table& table, Domain domain, std::string_view key, std::uint32_t hash,
            ReaderTable* holder, Found& found);

// True if `found` is part of a group that was committed after last_group read `group_at_start`.
inline bool committed_since(const Table& table, const Found& found, std::uint32_t group_at_start) {
  // The differences keep this right when the counter wraps.
  return found.group != 0 &&
         found.group - group_at_start - 1 < table.header().last_group.get() - group_at_start;
}

}  // namespace tiffin::index

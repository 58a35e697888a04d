// Remembers the cohorts of recently evicted keys ("ghosts"), so that a key that returns counts as a
// reuse. The cache is bounded and approximate: a false match only distorts a statistic.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "storage/eviction/cohort.h"
#include "util/private_pages.h"

namespace tiffin::eviction {

// A set-associative table with about one bucket (a cache line of 16 ghosts) per resident object.
class GhostCache {
 public:
  // If the bucket is full, returns the ghost that was dropped: `ghost` itself or an older one.
  std::optional<Cohort> add(std::uint64_t fingerprint, Cohort ghost, Epoch now,
                            std::uint32_t residents);
  std::optional<Cohort> extract(std::uint64_t fingerprint, Epoch now);
  // Call it whenever an object leaves. It drops the ghosts of a cache that has all but emptied, as
  // after an invalidation, and frees a part of the tables that are no longer used.
  void shrink_for(std::uint32_t residents);

 private:
  struct Entry {
    std::uint32_t tag : 14;  // Some bits of the fingerprint. 0 marks an empty entry.
    std::uint32_t epoch : 11;
    std::uint32_t reuse_class : 7;
  };
  using Bucket = std::array<Entry, 16>;
  struct Table {
    Bucket& operator[](std::uint64_t number) const {
      return static_cast<Bucket*>(pages.data())[number];
    }
    Bucket& bucket_of(std::uint64_t fingerprint) const {
      return (*this)[((fingerprint >> 32U) * size) >> 32U];
    }
    PrivatePages pages;
    std::uint32_t size = 0;
  };

  static std::uint32_t age_of(Entry entry, Epoch now);
  static Cohort ghost_of(Entry entry, Epoch now);
  void grow_if_needed(std::uint32_t residents, Epoch now);
  void discard(Table& table);

  // Growing does not rehash. Lookups also search the previous table until its ghosts have expired.
  Table current_;
  Table previous_;
  std::vector<PrivatePages> discarded_;  // Freeing a large table at once would stall the node.
  Epoch grown_at_ = 0;
  std::uint32_t sweep_cursor_ = 0;
};

}  // namespace tiffin::eviction

// Remembers the blocks that have left both tiers, so that the admission policy recognises one that
// is put again. It is bounded and approximate: a false match costs at most one write.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>

namespace tiffin::store {

class DiskGhosts {
 public:
  static constexpr unsigned kMaxReturns = 3;

  struct Ghost {
    std::uint32_t age;           // The epochs since its last use.
    std::uint8_t awaited_class;  // Below 64.
    std::uint8_t returns;
  };

  // Sizes the table for about four ghosts per stored block. A change of size forgets all ghosts.
  void fit_to(std::uint32_t stored_blocks);
  // Displaces the oldest ghost of a full bucket.
  void add(std::uint64_t fingerprint, const Ghost& ghost, std::uint32_t epoch);
  std::optional<Ghost> extract(std::uint64_t fingerprint, std::uint32_t epoch);

 private:
  struct Entry {
    std::uint32_t tag : 14;  // Some bits of the fingerprint. 0 marks an empty entry.
    std::uint32_t epoch : 10;
    std::uint32_t awaited_class : 6;
    std::uint32_t returns : 2;
  };
  using Bucket = std::array<Entry, 8>;
  struct Free {
    void operator()(Bucket* buckets) const { std::free(buckets); }
  };

  Bucket& bucket_of(std::uint64_t fingerprint) const {
    return buckets_.get()[((fingerprint >> 32U) * size_) >> 32U];
  }

  std::unique_ptr<Bucket, Free> buckets_;
  std::uint64_t size_ = 0;
};

}  // namespace tiffin::store

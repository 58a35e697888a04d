// Simulates an LRU cache that is as large as the disk and admits every block. It stores no keys,
// only the bytes that were last used in each epoch, so the caller remembers the epoch of each key.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>

namespace tiffin::store {

class DiskShadow {
 public:
  // An epoch ends when this fraction of the capacity has been missed, and so inserted.
  static constexpr std::uint32_t kEpochsPerCapacity = 64;

  explicit DiskShadow(std::uint64_t capacity) : capacity_(capacity) {}

  std::uint64_t capacity() const { return capacity_; }
  void set_capacity(std::uint64_t bytes) { capacity_ = bytes; }
  std::uint32_t epoch() const { return epoch_; }

  // `age` is the number of epochs since the block's last use. Returns whether this use is a hit.
  bool use(std::optional<std::uint32_t> age, std::uint64_t bytes) {
    const bool is_hit = age && remove(*age, bytes);
    bytes_at(0) += bytes;
    total_ += bytes;
    if (!is_hit) missed_in_epoch_ += bytes;
    while (total_ > capacity_ && max_age_ > 0) evict_oldest_epoch();
    return is_hit;
  }

  // Returns whether the cache had the block.
  bool remove(std::uint32_t age, std::uint64_t bytes) {
    if (age > max_age_) return false;
    bytes = std::min(bytes, bytes_at(age));
    bytes_at(age) -= bytes;
    total_ -= bytes;
    return true;
  }

  bool end_epoch_if_full() {
    if (missed_in_epoch_ < capacity_ / kEpochsPerCapacity) return false;
    if (max_age_ + 1 == bytes_.size()) evict_oldest_epoch();
    missed_in_epoch_ = 0;
    ++epoch_;
    ++max_age_;
    return true;
  }

 private:
  std::uint64_t& bytes_at(std::uint32_t age) { return bytes_[(epoch_ - age) % bytes_.size()]; }
  void evict_oldest_epoch() { total_ -= std::exchange(bytes_at(max_age_--), 0); }

  std::uint64_t capacity_;
  std::array<std::uint64_t, std::size_t{2} * kEpochsPerCapacity> bytes_{};
  std::uint64_t total_ = 0;
  std::uint64_t missed_in_epoch_ = 0;
  std::uint32_t epoch_ = 0;
  std::uint32_t max_age_ = 0;  // Of the blocks that the cache still has.
};

}  // namespace tiffin::store

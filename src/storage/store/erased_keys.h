// Maps the hashes of erased keys to bit masks of drives. A full disk erases a key for each write,
// so this is a flat table with linear probing, which allocates nothing once it has grown.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace tiffin::store {

class ErasedKeys {
 public:
  struct Entry {
    std::size_t key = 0;
    std::uint64_t drives = 0;  // 0 marks an empty entry.
  };

  std::size_t size() const { return size_; }
  // Includes the empty ones.
  const std::vector<Entry>& entries() const { return entries_; }
  std::uint64_t drives_of(std::size_t key) const {
    return size_ > 0 ? entries_[position_of(key)].drives : 0;
  }

  // `drives` must not be 0.
  void add(std::size_t key, std::uint64_t drives) {
    if (2 * size_ >= entries_.size()) grow();
    Entry& entry = entries_[position_of(key)];
    if (entry.drives == 0) ++size_;
    entry = {key, entry.drives | drives};
  }

  // Keeps the table's memory unless most of it was unused.
  void clear() {
    if (entries_.size() > 16 * size_) entries_ = std::vector<Entry>();
    std::ranges::fill(entries_, Entry{});
    size_ = 0;
  }

 private:
  std::size_t position_of(std::size_t key) const {
    const std::size_t mask = entries_.size() - 1;
    std::size_t position = key & mask;
    while (entries_[position].drives != 0 && entries_[position].key != key)
      position = (position + 1) & mask;
    return position;
  }

  void grow() {
    const std::vector<Entry> old =
        std::exchange(entries_, std::vector<Entry>(std::max<std::size_t>(16, 2 * entries_.size())));
    for (const Entry& entry : old) {
      if (entry.drives != 0) entries_[position_of(entry.key)] = entry;
    }
  }

  std::vector<Entry> entries_;  // Its size is 0 or a power of two.
  std::size_t size_ = 0;
};

}  // namespace tiffin::store

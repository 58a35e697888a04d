// A set of ids that is compact if they are adjacent, and that never rehashes.
#pragma once

#include <bit>
#include <cstdint>
#include <map>

namespace tiffin::store {

class IdSet {
 public:
  std::size_t size() const { return size_; }

  bool contains(std::uint32_t id) const {
    const auto word = words_.find(id / 64);
    return word != words_.end() && (word->second & bit(id)) != 0;
  }
  // The id must not be in the set.
  void insert(std::uint32_t id) {
    words_[id / 64] |= bit(id);
    ++size_;
  }
  // Returns whether the id was in the set.
  bool erase(std::uint32_t id) {
    const auto word = words_.find(id / 64);
    if (word == words_.end() || (word->second & bit(id)) == 0) return false;
    word->second &= ~bit(id);
    if (word->second == 0) words_.erase(word);
    --size_;
    return true;
  }
  // Removes and returns the lowest id. The set must not be empty.
  std::uint32_t pop() {
    const auto [number, word] = *words_.begin();
    const std::uint32_t id = (number * 64) + static_cast<std::uint32_t>(std::countr_zero(word));
    erase(id);
    return id;
  }

 private:
  static std::uint64_t bit(std::uint32_t id) { return std::uint64_t{1} << (id % 64); }

  std::map<std::uint32_t, std::uint64_t> words_;
  std::size_t size_ = 0;
};

}  // namespace tiffin::store

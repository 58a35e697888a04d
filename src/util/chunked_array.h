// Containers that grow without copying their contents, so that no insertion is slow, and that give
// their memory back to the kernel as they empty.
#pragma once

#include <array>
#include <bit>
#include <bitset>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "util/private_pages.h"

namespace tiffin {

// An element is in use from extend_to(), which starts it as T{}, until erase(). Only then may it be
// written. The others read as T{} or as zero bytes. Addresses are stable.
template <class T>
class ChunkedArray {
 public:
  ChunkedArray() = default;
  ChunkedArray(ChunkedArray&& other) noexcept { *this = std::move(other); }
  ChunkedArray& operator=(ChunkedArray&& other) noexcept {
    std::swap(elements_, other.elements_);
    std::swap(chunks_, other.chunks_);
    std::swap(last_emptied_, other.last_emptied_);
    return *this;
  }
  ~ChunkedArray() {
    for (T* const first : elements_) std::destroy_n(first, kChunkSize);
  }

  T& operator[](std::uint32_t id) { return elements_[id / kChunkSize][id % kChunkSize]; }
  const T& operator[](std::uint32_t id) const {
    return elements_[id / kChunkSize][id % kChunkSize];
  }

  bool covers(std::uint32_t id) const { return id / kChunkSize < elements_.size(); }

  T& extend_to(std::uint32_t id) {
    if (!covers(id) || chunks_[id / kChunkSize]->is_released) [[unlikely]]
      provide_chunk(id / kChunkSize);
    Chunk& chunk = *chunks_[id / kChunkSize];
    if (!chunk.is_used[id % kChunkSize]) {
      chunk.is_used[id % kChunkSize] = true;
      ++chunk.used;
      (*this)[id] = T{};
    }
    return (*this)[id];
  }

  // Does nothing if the element is not in use.
  void erase(std::uint32_t id) {
    if (!covers(id)) return;
    Chunk& chunk = *chunks_[id / kChunkSize];
    if (!chunk.is_used[id % kChunkSize]) return;
    chunk.is_used[id % kChunkSize] = false;
    (*this)[id] = T{};
    if (--chunk.used == 0 && id / kChunkSize >= kRetainedChunks) on_emptied(id / kChunkSize);
  }

 private:
  static constexpr std::uint32_t kChunkSize = 4096;
  // IdAllocator reuses the lowest ids first, so their chunks would soon be needed again.
  static constexpr std::uint32_t kRetainedChunks = 32;
  static constexpr bool kCanRelease = std::is_trivially_copyable_v<T>;

  struct Chunk {
    std::uint32_t used = 0;
    bool is_released = kCanRelease;
    PrivatePages pages{kChunkSize * sizeof(T)};
    std::bitset<kChunkSize> is_used;
  };

  [[gnu::noinline]] void provide_chunk(std::uint32_t number) {
    while (chunks_.size() <= number) {
      const Chunk& added = *chunks_.emplace_back(std::make_unique<Chunk>());
      elements_.push_back(static_cast<T*>(added.pages.data()));
      if (!kCanRelease) std::uninitialized_value_construct_n(elements_.back(), kChunkSize);
    }
    chunks_[number]->is_released = false;
    // Most arrays stay small, so the first chunk takes only the pages that are written.
    if (number > 0) chunks_[number]->pages.populate();
  }

  // The chunk that emptied last is kept, so that one id which comes and goes causes no system call.
  [[gnu::noinline]] void on_emptied(std::uint32_t number) {
    const std::uint32_t previous = std::exchange(last_emptied_, number);
    if (!kCanRelease || previous == 0 || previous == number || chunks_[previous]->used > 0) return;
    chunks_[previous]->pages.release();
    chunks_[previous]->is_released = true;
  }

  std::vector<T*> elements_;  // The start of each chunk's pages.
  std::vector<std::unique_ptr<Chunk>> chunks_;
  std::uint32_t last_emptied_ = 0;
};

// Allocates small ids, and reuses the lowest released one first. That keeps the ids of a batch
// adjacent, and lets the chunks of high ids empty. It never returns 0, so 0 can mean "none".
class IdAllocator {
 public:
  std::uint32_t allocate() {
    if (free_count_ == 0) return ++highest_;
    --free_count_;
    if (free_[first_word_] == 0) find_first_word();
    const std::uint32_t id = lowest_in(free_[first_word_], first_word_);
    if (clear(free_[id / 64], id) && clear(words_[id >> 12U], id / 64))
      clear(groups_[id >> 18U], id >> 12U);
    return id;
  }

  void release(std::uint32_t id) {
    if ((id >> 12U) >= words_.size()) [[unlikely]] {
      words_.resize((id >> 12U) + 1);
      groups_.resize((id >> 18U) + 1);
    }
    free_.extend_to(id / 64) |= bit(id);
    words_[id >> 12U] |= bit(id / 64);
    groups_[id >> 18U] |= bit(id >> 12U);
    if (free_count_++ == 0 || id / 64 < first_word_) first_word_ = id / 64;
  }

  std::uint32_t in_use() const { return highest_ - free_count_; }
  std::uint32_t highest() const { return highest_; }

 private:
  static std::uint64_t bit(std::uint32_t number) { return std::uint64_t{1} << (number % 64); }
  // Returns whether that was the word's last bit.
  static bool clear(std::uint64_t& word, std::uint32_t number) {
    return (word &= ~bit(number)) == 0;
  }
  static std::uint32_t lowest_in(std::uint64_t word, std::uint32_t word_number) {
    return (word_number * 64) + static_cast<std::uint32_t>(std::countr_zero(word));
  }

  void find_first_word() {
    std::uint32_t top = first_word_ >> 12U;
    while (groups_[top] == 0) ++top;
    const std::uint32_t group = lowest_in(groups_[top], top);
    first_word_ = lowest_in(words_[group], group);
  }

  // `free_` has a bit for each released id. The next two each have a bit for every nonzero word of
  // the one before.
  ChunkedArray<std::uint64_t> free_;
  std::vector<std::uint64_t> words_;
  std::vector<std::uint64_t> groups_;
  std::uint32_t first_word_ = 0;  // No word of `free_` before this one has a bit.
  std::uint32_t free_count_ = 0;
  std::uint32_t highest_ = 0;
};

// Stores values under ids that it allocates.
template <class T>
class Slab {
 public:
  std::uint32_t add(T value) {
    const std::uint32_t id = ids_.allocate();
    values_.extend_to(id) = std::move(value);
    return id;
  }

  void erase(std::uint32_t id) {
    values_.erase(id);
    ids_.release(id);
  }

  T& operator[](std::uint32_t id) { return values_[id]; }
  const T& operator[](std::uint32_t id) const { return values_[id]; }
  std::uint32_t size() const { return ids_.in_use(); }
  std::uint32_t highest() const { return ids_.highest(); }

 private:
  IdAllocator ids_;
  ChunkedArray<T> values_;
};

}  // namespace tiffin

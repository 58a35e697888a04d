// Containers that grow without copying their contents, so that no insertion is slow.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace tiffin {

// Elements start value-initialised, and their addresses are stable.
template <class T>
class ChunkedArray {
 public:
  T& operator[](std::uint32_t id) { return (*chunks_[id / kChunkSize])[id % kChunkSize]; }
  const T& operator[](std::uint32_t id) const {
    return (*chunks_[id / kChunkSize])[id % kChunkSize];
  }

  bool covers(std::uint32_t id) const { return id / kChunkSize < chunks_.size(); }

  T& extend_to(std::uint32_t id) {
    while (!covers(id)) chunks_.push_back(std::make_unique<std::array<T, kChunkSize>>());
    return (*this)[id];
  }

 private:
  static constexpr std::uint32_t kChunkSize = 4096;
  std::vector<std::unique_ptr<std::array<T, kChunkSize>>> chunks_;
};

// Allocates small ids and reuses released ones. It never returns 0, so 0 can mean "none".
class IdAllocator {
 public:
  std::uint32_t allocate() { return free_count_ > 0 ? free_ids_[--free_count_] : ++highest_; }
  void release(std::uint32_t id) { free_ids_.extend_to(free_count_++) = id; }

  std::uint32_t in_use() const { return highest_ - free_count_; }
  std::uint32_t highest() const { return highest_; }

 private:
  ChunkedArray<std::uint32_t> free_ids_;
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
    values_[id] = T{};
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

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
  T& operator[](std::uint32_t id) { return (*chunks_[id / kChunk])[id % kChunk]; }
  const T& operator[](std::uint32_t id) const { return (*chunks_[id / kChunk])[id % kChunk]; }

  bool covers(std::uint32_t id) const { return id / kChunk < chunks_.size(); }

  T& extend_to(std::uint32_t id) {
    while (!covers(id)) chunks_.push_back(std::make_unique<std::array<T, kChunk>>());
    return (*this)[id];
  }

 private:
  static constexpr std::uint32_t kChunk = 4096;
  std::vector<std::unique_ptr<std::array<T, kChunk>>> chunks_;
};

// Allocates small ids and reuses released ones. It never returns 0, so 0 can mean "none".
class IdPool {
 public:
  std::uint32_t take() { return spare_count_ > 0 ? spare_[--spare_count_] : ++highest_; }
  void give_back(std::uint32_t id) { spare_.extend_to(spare_count_++) = id; }

  std::uint32_t in_use() const { return highest_ - spare_count_; }
  std::uint32_t highest() const { return highest_; }

 private:
  ChunkedArray<std::uint32_t> spare_;
  std::uint32_t spare_count_ = 0;
  std::uint32_t highest_ = 0;
};

// Stores values under ids that it allocates.
template <class T>
class Slab {
 public:
  std::uint32_t add(T value) {
    const std::uint32_t id = ids_.take();
    records_.extend_to(id) = std::move(value);
    return id;
  }

  void erase(std::uint32_t id) {
    records_[id] = T{};
    ids_.give_back(id);
  }

  T& operator[](std::uint32_t id) { return records_[id]; }
  const T& operator[](std::uint32_t id) const { return records_[id]; }
  std::uint32_t size() const { return ids_.in_use(); }
  std::uint32_t highest() const { return ids_.highest(); }

 private:
  IdPool ids_;
  ChunkedArray<T> records_;
};

}  // namespace tiffin

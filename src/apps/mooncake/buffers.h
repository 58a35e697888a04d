// The caller's memory, which comes as bare addresses: what is registered, and on which device.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "tiffin/gpu.h"

namespace tiffin::mooncake {

// For any thread.
class Buffers {
 public:
  static constexpr std::size_t kMaxRegistered = std::size_t{1} << 20U;

  Status add(std::uintptr_t start, std::uint64_t size);
  Status remove(std::uintptr_t start);
  // From `address` to the end of its registered range; nothing if it is in none.
  std::optional<std::uint64_t> room_at(std::uintptr_t address) const;

  // Tells a GPU's memory from the host's, registered or not. For one batch, on one thread.
  class Finder {
   public:
    explicit Finder(const Buffers& buffers) : buffers_(buffers) {}
    // An ordinal, or kHost.
    int device_of(const void* pointer);

   private:
    const Buffers& buffers_;
    std::uintptr_t start_ = 0;  // These three are of the range that was last met.
    std::uint64_t size_ = 0;
    int device_ = kHost;
    std::optional<bool> has_cuda_;
  };

 private:
  struct Range {
    std::uintptr_t start;
    std::uint64_t size;
    int device;
  };

  std::optional<Range> range_at(std::uintptr_t address) const;

  mutable std::mutex mutex_;
  std::map<std::uintptr_t, Range> by_end_;
};

}  // namespace tiffin::mooncake

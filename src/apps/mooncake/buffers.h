// Tracks the buffers that the caller has registered, and finds the device of a raw address.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "tiffin/gpu.h"

namespace tiffin::mooncake {

// Thread-safe.
class BufferRegistry {
 public:
  static constexpr std::size_t kMaxRegistered = std::size_t{1} << 20U;

  Status add(std::uintptr_t start, std::uint64_t size);
  Status remove(std::uintptr_t start);
  // Returns the bytes from `address` to the end of its registered range, or nullopt if it has none.
  std::optional<std::uint64_t> bytes_after(std::uintptr_t address) const;

  // Finds the device of any address, registered or not. Use one for one batch, on one thread.
  class DeviceFinder {
   public:
    explicit DeviceFinder(const BufferRegistry& buffers) : buffers_(buffers) {}
    // Returns a GPU's ordinal, or kHost.
    int device_of(const void* pointer);

   private:
    const BufferRegistry& buffers_;
    std::uintptr_t start_ = 0;  // These three cache the last registered range that was found.
    std::uint64_t size_ = 0;
    int device_ = kHost;
    bool has_looked_for_cuda_ = false;
    bool has_cuda_ = false;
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

// A fixed amount of memory for compressed values on their way to or from a drive. Reusing it saves
// a page fault for each page of each value. It is not thread-safe.
#pragma once

#include <memory>
#include <span>

#include "storage/disk/file.h"
#include "storage/memory/allocator.h"

namespace tiffin::disk {

class BufferPool {
 public:
  // Returns its memory to the pool when it is destroyed, so it must not outlive the pool.
  class Buffer {
   public:
    Buffer() = default;
    explicit operator bool() const { return data_ != nullptr; }
    std::span<std::byte> bytes() const { return {data_.get(), size_}; }

   private:
    friend class BufferPool;
    struct Release {
      void operator()(std::byte* /*data*/) const { allocator->release(extent); }

      memory::Allocator* allocator;
      memory::ExtentId extent;
    };

    std::unique_ptr<std::byte, Release> data_{nullptr, Release{}};
    std::size_t size_ = 0;
  };

  // The memory is taken from the system only as it is used.
  explicit BufferPool(std::uint64_t capacity) : allocator_(capacity) {}
  BufferPool(const BufferPool&) = delete;
  BufferPool& operator=(const BufferPool&) = delete;

  // Returns a buffer that is aligned for O_DIRECT, or an empty one if there is no room now.
  Buffer acquire(std::size_t size);

 private:
  memory::Allocator allocator_;
  PageBuffer memory_;
};

}  // namespace tiffin::disk

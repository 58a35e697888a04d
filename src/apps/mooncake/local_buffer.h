// Allocates the memory of BufferHandles from a private area, which Mooncake calls the local buffer.
//
// TorchSpec keeps reading a handle's memory after it has dropped the handle. So freed memory stays
// mapped, and keeps its bytes until it is allocated again.
#pragma once

#include <memory>
#include <mutex>
#include <span>

#include "storage/memory/allocator.h"
#include "tiffin/result.h"

namespace tiffin::mooncake {

struct BufferHandle {
  std::shared_ptr<std::byte> memory;  // Null on a miss. Keeps the local buffer mapped.
  std::uint64_t size = 0;
};

// Thread-safe.
class LocalBuffer : public std::enable_shared_from_this<LocalBuffer> {
 public:
  // The area takes no physical memory until it is written.
  static Result<std::shared_ptr<LocalBuffer>> create(std::uint64_t size);
  explicit LocalBuffer(std::span<std::byte> area) : area_(area), allocator_(area.size()) {}
  LocalBuffer(const LocalBuffer&) = delete;
  LocalBuffer& operator=(const LocalBuffer&) = delete;
  ~LocalBuffer();

  Result<BufferHandle> allocate(std::uint64_t size);

 private:
  std::span<std::byte> area_;
  std::mutex mutex_;
  memory::Allocator allocator_;
};

}  // namespace tiffin::mooncake

// The private memory behind BufferHandles.
//
// TorchSpec goes on reading a handle's memory after it has dropped the handle. So freed memory
// stays mapped, and keeps its bytes until it is given out again.
#pragma once

#include <memory>
#include <mutex>
#include <span>

#include "storage/memory/allocator.h"
#include "tiffin/result.h"

namespace tiffin::mooncake {

struct Staged {
  std::shared_ptr<std::byte> memory;  // Null if there is none. It keeps its area alive.
  std::uint64_t size = 0;
};

// For any thread.
class Staging : public std::enable_shared_from_this<Staging> {
 public:
  // Pages cost nothing until they are used.
  static Result<std::shared_ptr<Staging>> create(std::uint64_t size);
  explicit Staging(std::span<std::byte> area) : area_(area), allocator_(area.size()) {}
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  Result<Staged> take(std::uint64_t size);

 private:
  std::span<std::byte> area_;
  std::mutex mutex_;
  memory::Allocator allocator_;
};

}  // namespace tiffin::mooncake

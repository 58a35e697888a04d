// Context makes driver calls on one GPU from any thread, and returns owners of what they create.
#pragma once

#include <memory>
#include <span>

#include "client/gpu/driver.h"
#include "util/errors.h"

namespace tiffin::gpu {

// Owns an allocation on a device, or the registration of host memory.
using Memory = std::shared_ptr<std::byte>;
// Owns a Stream or an Event.
using Handle = std::shared_ptr<void>;

// Cheap to copy.
class Context {
 public:
  Context(Driver& driver, int ordinal) : driver_(&driver), ordinal_(ordinal) {}

  int ordinal() const { return ordinal_; }

  // Runs `call`, which returns a DriverError, with this GPU as the thread's device. `action`
  // completes the message "cannot ...".
  template <class F>
  Status run(std::string_view action, F call) const {
    ThreadState previous;
    DriverError failed = driver_->enter(ordinal_, &previous);
    if (failed == nullptr) failed = call(*driver_);
    driver_->leave(previous);
    if (failed == nullptr) return {};
    return fail(Code::kUnavailable, "GPU {} cannot {}: {}; check it with nvidia-smi", ordinal_,
                action, failed);
  }

  Result<Memory> allocate(std::size_t bytes) const;
  // Allocates shared memory like an arena's, and registers it as a whole.
  Result<Memory> allocate_pinned(std::size_t bytes) const;
  // The memory must outlive the result.
  Result<Memory> register_host(std::span<std::byte> host) const;
  Result<Handle> create_stream() const;
  Result<Handle> create_event() const;
  Result<std::uint64_t> free_memory() const;

 private:
  auto deleter(void (Driver::*destroy)(void*)) const;

  Driver* driver_;
  int ordinal_;
};

}  // namespace tiffin::gpu

#define TIFFIN_GPU_TRY(call)                                               \
  do {                                                                     \
    if (const ::tiffin::gpu::DriverError failed_ = (call)) return failed_; \
  } while (false)

// Makes driver calls on one GPU from any thread, and owns what they create.
#pragma once

#include <memory>
#include <span>

#include "client/gpu/driver.h"
#include "util/errors.h"

namespace tiffin::gpu {

// Memory that gives itself back: a device's own, or the host's while it is registered.
using Memory = std::shared_ptr<std::byte>;
// A Stream or an Event that destroys itself.
using Handle = std::shared_ptr<void>;

// Cheap to copy.
class Context {
 public:
  Context(Driver& driver, int ordinal) : driver_(&driver), ordinal_(ordinal) {}

  int ordinal() const { return ordinal_; }

  // Runs `call`, which returns a Failure, with this as the thread's device. `action` completes
  // "cannot".
  template <class F>
  Status run(std::string_view action, F call) const {
    ThreadState previous;
    Failure failed = driver_->enter(ordinal_, &previous);
    if (failed == nullptr) failed = call(*driver_);
    driver_->leave(previous);
    if (failed == nullptr) return {};
    return fail(Code::kUnavailable, "GPU {} cannot {}: {}; check it with nvidia-smi", ordinal_,
                action, failed);
  }

  Result<Memory> allocate(std::size_t bytes) const;
  // New memory of the same kind as an arena, as one registration.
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

// For code that returns a Failure.
#define TIFFIN_GPU_TRY(call)                                           \
  do {                                                                 \
    if (const ::tiffin::gpu::Failure failed_ = (call)) return failed_; \
  } while (false)

// Owners of file descriptors, which are closed in forked children.
#pragma once

#include <string_view>
#include <utility>

#include "util/errors.h"
#include "util/fork.h"

namespace tiffin {

class Fd {
 public:
  Fd() = default;
  // Adopts a descriptor that was opened under `lock`.
  Fd(int descriptor, ForkLock& lock) : descriptor_(descriptor) {
    lock.close_in_children(descriptor);
  }
  Fd(Fd&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)), stamp_(other.stamp_) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    std::swap(stamp_, other.stamp_);
    return *this;
  }
  ~Fd();

  // Runs a non-blocking system call that returns a descriptor. The call's errno is preserved.
  template <class SystemCall>
  static Result<Fd> open(std::string_view action, SystemCall call) {
    ForkLock lock;
    const int descriptor = call();
    if (descriptor < 0) return errno_error(action);
    return Fd(descriptor, lock);
  }

  int get() const { return descriptor_; }
  bool valid() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
  ProcessStamp stamp_;
};

// The descriptor is readable from notify() until clear().
class EventFd {
 public:
  EventFd() = default;
  explicit EventFd(Fd fd) : fd_(std::move(fd)) {}
  static Result<EventFd> create();

  void notify() const;
  void clear() const;
  const Fd& fd() const { return fd_; }

 private:
  Fd fd_;
};

}  // namespace tiffin

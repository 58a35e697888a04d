#include "util/fd.h"

#include <sys/eventfd.h>
#include <unistd.h>

namespace tiffin {

Fd::~Fd() {
  if (descriptor_ < 0 || stamp_.is_inherited()) return;
  ForkLock lock;
  lock.forget(descriptor_);
  ::close(descriptor_);
}

Result<EventFd> EventFd::create() {
  TIFFIN_LET(
      fd, Fd::open("create an eventfd", [] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }));
  return EventFd(std::move(fd));
}

void EventFd::notify() const { ::eventfd_write(fd_.get(), 1); }

void EventFd::clear() const {
  eventfd_t count = 0;
  ::eventfd_read(fd_.get(), &count);
}

}  // namespace tiffin

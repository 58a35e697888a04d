#include "util/fd.h"

#include <sys/eventfd.h>
#include <unistd.h>

namespace tiffin {

Fd::~Fd() {
  if (descriptor_ < 0 || stamp_.inherited()) return;
  ForkLock lock;
  lock.forget(descriptor_);
  ::close(descriptor_);
}

Result<Bell> Bell::create() {
  TIFFIN_LET(
      fd, Fd::open("create an eventfd", [] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }));
  return Bell(std::move(fd));
}

void Bell::ring() const { ::eventfd_write(fd_.get(), 1); }

void Bell::clear() const {
  eventfd_t rings = 0;
  ::eventfd_read(fd_.get(), &rings);
}

}  // namespace tiffin

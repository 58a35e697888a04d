// A thin wrapper of epoll that identifies each descriptor by a token of the caller's choice.
#pragma once

#include <sys/epoll.h>

#include <array>
#include <cstdint>
#include <span>

#include "util/blocking.h"
#include "util/fd.h"

namespace tiffin::node {

class Poller {
 public:
  static Result<Poller> create() {
    TIFFIN_LET(fd, Fd::open("create an epoll", [] { return ::epoll_create1(EPOLL_CLOEXEC); }));
    return Poller(std::move(fd));
  }

  Status add(const Fd& fd, std::uint64_t token, std::uint32_t events) {
    if (!control(EPOLL_CTL_ADD, fd, token, events)) return errno_error("watch a descriptor");
    return {};
  }

  void change(const Fd& fd, std::uint64_t token, std::uint32_t events) {
    control(EPOLL_CTL_MOD, fd, token, events);
  }

  // Closing a descriptor is not enough, because another process may share the open file.
  void remove(const Fd& fd) { control(EPOLL_CTL_DEL, fd, 0, 0); }

  std::span<const epoll_event> wait(Time deadline) {
    const int count = epoll_wait_until(fd_.get(), events_, deadline);
    return std::span(events_).first(static_cast<std::size_t>(std::max(count, 0)));
  }

 private:
  explicit Poller(Fd fd) : fd_(std::move(fd)) {}

  bool control(int operation, const Fd& fd, std::uint64_t token, std::uint32_t events) {
    epoll_event event{events, {.u64 = token}};
    return ::epoll_ctl(fd_.get(), operation, fd.get(), &event) == 0;
  }

  Fd fd_;
  std::array<epoll_event, 64> events_{};
};

}  // namespace tiffin::node

// Notices that the other end of a socket has gone, while no call is looking.
#pragma once

#include <functional>

#include "util/fd.h"

namespace tiffin::client {

class HangUpWatch {
 public:
  // One thread of the process watches all sockets, and calls `on_hang_up` at most once. That may
  // destroy the watch, and may still be running after the watch was destroyed elsewhere.
  // The socket must outlive the watch.
  static Result<std::unique_ptr<HangUpWatch>> start(const Fd& socket,
                                                    std::function<void()> on_hang_up);
  HangUpWatch(const HangUpWatch&) = delete;
  HangUpWatch& operator=(const HangUpWatch&) = delete;
  ~HangUpWatch();

 private:
  HangUpWatch(int socket, std::uint64_t id) : socket_(socket), id_(id) {}

  int socket_;
  std::uint64_t id_;
};

}  // namespace tiffin::client

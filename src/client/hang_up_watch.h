// Detects that the peer has closed a socket, even while no call is using the socket.
#pragma once

#include <functional>

#include "util/fd.h"

namespace tiffin::client {

class HangUpWatch {
 public:
  // One thread of the process watches all sockets, and calls `on_hang_up` at most once. The
  // callback may destroy the watch, and may still be running after another thread has destroyed it.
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

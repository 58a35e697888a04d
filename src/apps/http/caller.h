// Lets a request handler detect that its client has disconnected or that the server is stopping.
#pragma once

#include <poll.h>

#include <chrono>
#include <stop_token>

#include "apps/http/outcome.h"

namespace tiffin::http {

// The client of one request. A handler that blocks calls check() at least every kCheckInterval.
struct Caller {
  static constexpr std::chrono::milliseconds kCheckInterval{100};

  VoidOutcome check() const {
    if (stopping.stop_requested()) {
      return problem(kServiceUnavailable, "the node is stopping; try again once it is back");
    }
    pollfd poll_entry{.fd = socket, .events = POLLRDHUP};
    if (::poll(&poll_entry, 1, 0) > 0) return problem(kBadRequest, "the client has disconnected");
    return {};
  }

  // For work that is worth finishing after the client has disconnected.
  Caller ignoring_disconnect() const { return {stopping}; }

  std::stop_token stopping;
  int socket = -1;
};

}  // namespace tiffin::http

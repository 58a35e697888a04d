// A node's TCP listener. It serves each inbound connection on a thread of its own.
#pragma once

#include <list>
#include <mutex>
#include <thread>

#include "protocol/transport/handshake.h"
#include "util/log.h"

namespace tiffin::net {

class Acceptor {
 public:
  static constexpr std::size_t kMaxLinks = 4096;
  // The most connections that may be in the handshake at once.
  static constexpr std::size_t kMaxStrangers = 256;

  struct Handlers {
    std::function<void(wire::Stream)> on_session;
    // Sends the reply itself, or returns an error to be sent instead. A connection that is broken
    // afterwards is closed.
    std::function<Status(Link&, const Letter&)> on_request;
  };

  Acceptor(Fd listener, Terms terms) : listener_(std::move(listener)), terms_(std::move(terms)) {}
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor() { stop(); }

  Status start(Handlers handlers);
  // Closes every connection, and waits for the handlers.
  void stop();

 private:
  struct Guest {
    std::thread thread;
    int socket = -1;  // -1 once the socket is closed or handed to a session.
    bool done = false;
  };

  void accept_all();
  void take(Fd socket, std::string peer);
  void host(Guest& guest, Link& link);
  void serve(Link& link) const;
  // Negotiates UCX if the caller asks for it, and returns the caller's first request.
  Result<Letter> choose_carrier(Link& link) const;
  void count_carrier(const Link& link, const Status& uses_ucx) const;
  void complain(const Link& link, const Error& error);

  Fd listener_;
  Terms terms_;
  Handlers handlers_;
  Bell stop_;
  std::thread thread_;
  std::mutex mutex_;  // Guards all below.
  std::list<Guest> guests_;
  std::size_t strangers_ = 0;
  LogThrottle refusal_log_throttle_{std::chrono::seconds(1)};
};

}  // namespace tiffin::net

// A node's TCP listener. Each link that it admits is served on a thread of its own.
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
  // Of them, those that have yet to prove anything.
  static constexpr std::size_t kMaxStrangers = 256;

  struct Handlers {
    std::function<void(wire::Stream)> on_session;
    // Sends the answer itself. An error is sent in its place, and closes the link if that is
    // broken.
    std::function<Status(Link&, const Letter&)> on_request;
  };

  Acceptor(Fd listener, Terms terms) : listener_(std::move(listener)), terms_(std::move(terms)) {}
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor() { stop(); }

  Status start(Handlers handlers);
  // Closes every link, and waits for the handlers.
  void stop();

 private:
  struct Guest {
    std::thread thread;
    int socket = -1;  // For as long as it is open and ours.
    bool done = false;
  };

  void accept_all();
  void take(Fd socket, std::string peer);
  void host(Guest& guest, Link& link);
  void serve(Link& link) const;
  // Deals with what the caller has to say about UCX, and returns its first request.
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

// A node's TCP listener. It serves each inbound connection on a thread of its own.
#pragma once

#include <list>
#include <mutex>

#include "protocol/transport/handshake.h"
#include "util/log.h"
#include "util/thread.h"

namespace tiffin::transport {

class Acceptor {
 public:
  static constexpr std::size_t kMaxConnections = 4096;
  // The most connections that may be in the handshake at once.
  static constexpr std::size_t kMaxUnauthenticated = 256;

  struct Handlers {
    std::function<void(wire::Stream)> on_session;
    // Sends the reply itself, or returns an error to be sent instead. A connection that is broken
    // afterwards is closed.
    std::function<Status(Connection&, const Message&)> on_request;
  };

  Acceptor(Fd listener, ConnectionOptions options)
      : listener_(std::move(listener)), options_(std::move(options)) {}
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor() { stop(); }

  Status start(Handlers handlers);
  // Closes every connection, and waits for the handlers.
  void stop();

 private:
  struct InboundConnection {
    Thread thread;
    int socket = -1;  // -1 once the socket is closed or handed to a session.
    bool done = false;
  };

  void accept_loop();
  void start_serving(Fd socket, std::string peer);
  void authenticate_and_serve(InboundConnection& inbound, Connection& connection);
  void serve(Connection& connection) const;
  // Negotiates UCX if the caller asks for it, and returns the caller's first request.
  Result<Message> choose_transport(Connection& connection) const;
  void count_transport(const Connection& connection, const Status& uses_ucx) const;
  void log_rejection(const Connection& connection, const Error& error);

  Fd listener_;
  ConnectionOptions options_;
  Handlers handlers_;
  EventFd stop_;
  Thread thread_;
  std::mutex mutex_;  // Guards all below.
  std::list<InboundConnection> inbound_;
  std::size_t unauthenticated_ = 0;
  LogThrottle rejection_log_throttle_{std::chrono::seconds(1)};
};

}  // namespace tiffin::transport

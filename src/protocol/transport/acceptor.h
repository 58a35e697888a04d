// A node's TCP listener. It serves each inbound connection on a fiber of its own.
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
    std::function<void(wire::Stream, const Caller&)> on_session;
    // Sends the reply itself, or returns an error to be sent instead. A connection that is broken
    // afterwards is closed.
    std::function<Status(Connection&, const Message&)> on_request;
  };

  Acceptor(std::unique_ptr<ServerSocket> listener, ConnectionOptions options)
      : listener_(std::move(listener)), options_(std::move(options)) {}
  Acceptor(Fd listener, ConnectionOptions options)
      : Acceptor(adopt_server_socket(std::move(listener)), std::move(options)) {}
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor() { stop(); }

  // Until the first call, any caller is accepted. A connection whose token is no longer accepted is
  // closed at its next request.
  void set_keyring(std::shared_ptr<const Keyring> keyring);
  Status start(Handlers handlers);
  // Closes every connection, and waits for the handlers.
  void stop();

 private:
  // Null once the socket is closed or handed to a session.
  using Inbound = std::list<Socket*>::iterator;

  void start_serving(ServerSocket::Accepted accepted);
  void authenticate_and_serve(Inbound inbound, Connection& connection);
  std::shared_ptr<const Keyring> keyring();
  void serve(Connection& connection);
  // Negotiates UCX if the caller asks for it, and returns the caller's first request.
  Result<Message> choose_transport(Connection& connection) const;
  void count_transport(const Connection& connection, const Status& uses_ucx) const;
  void log_rejection(const Connection& connection, const Error& error);

  std::unique_ptr<ServerSocket> listener_;
  ConnectionOptions options_;
  Handlers handlers_;
  Thread thread_;
  std::mutex mutex_;  // Guards all below.
  std::shared_ptr<const Keyring> keyring_ = std::make_shared<Keyring>();
  std::list<Socket*> inbound_;
  ConditionVariable all_closed_;
  std::size_t unauthenticated_ = 0;
  LogThrottle rejection_log_throttle_{std::chrono::seconds(1)};
};

}  // namespace tiffin::transport

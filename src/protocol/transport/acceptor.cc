#include "protocol/transport/acceptor.h"

#include <poll.h>

#include <array>
#include <cerrno>

#include "protocol/transport/endpoint.h"
#include "protocol/transport/ucx_handshake.h"
#include "util/thread.h"

namespace tiffin::transport {
namespace {

constexpr std::chrono::seconds kHandshakeTimeout{5};
constexpr std::chrono::seconds kIdleTimeout{60};
// A caller that stalls during a transfer is disconnected, which releases the values that it uses.
constexpr std::chrono::seconds kStallTimeout{30};

Result<Message> next_request(Connection& connection) {
  connection.set_timeouts({.idle_timeout = kIdleTimeout});
  Result<Message> message = connection.receive();
  connection.set_timeouts({.idle_timeout = kStallTimeout});
  return message;
}

}  // namespace

Status Acceptor::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  if (::listen(listener_.get(), SOMAXCONN) != 0) return errno_error("listen on the network");
  TIFFIN_LET(event_fd, EventFd::create());
  stop_ = std::move(event_fd);
  TIFFIN_LET(thread, start_thread("tiffin-accept", [this] { accept_loop(); }));
  thread_ = std::move(thread);
  return {};
}

void Acceptor::stop() {
  if (!thread_.joinable()) return;
  stop_.notify();
  thread_.join();
  listener_ = Fd();
  {
    const std::scoped_lock lock(mutex_);
    for (const InboundConnection& inbound : inbound_) ::shutdown(inbound.socket, SHUT_RDWR);
  }
  for (InboundConnection& inbound : inbound_) inbound.thread.join();
  inbound_.clear();
}

void Acceptor::accept_loop() {
  constexpr int kReapIntervalMs = 1000;
  constexpr int kPauseMs = 100;
  std::array<pollfd, 2> watched{{{stop_.fd().get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}}};
  while (::poll(watched.data(), watched.size(), kReapIntervalMs), watched[0].revents == 0) {
    {
      const std::scoped_lock lock(mutex_);
      inbound_.remove_if([](InboundConnection& inbound) {
        if (inbound.done) inbound.thread.join();
        return inbound.done;
      });
    }
    if (watched[1].revents == 0) continue;
    IpAddress peer;
    Result<Fd> socket = Fd::open("accept", [&] {
      return ::accept4(listener_.get(), reinterpret_cast<sockaddr*>(&peer.storage), &peer.length,
                       SOCK_NONBLOCK | SOCK_CLOEXEC);
    });
    if (socket.ok()) {
      start_serving(std::move(*socket), peer.host());
    } else {
      ::poll(watched.data(), 1, kPauseMs);  // Descriptors may have run out.
    }
  }
}

void Acceptor::start_serving(Fd socket, std::string peer) {
  set_tcp_options(socket);
  const auto connection = std::make_shared<Connection>(std::move(socket), std::move(peer));
  const std::scoped_lock lock(mutex_);
  if (inbound_.size() >= kMaxConnections || unauthenticated_ >= kMaxUnauthenticated) return;
  InboundConnection& inbound = inbound_.emplace_back();
  inbound.socket = connection->socket().get();
  Result<Thread> thread = start_thread("tiffin-conn", [this, &inbound, connection] {
    Connection own = std::move(*connection);
    authenticate_and_serve(inbound, own);
    const std::scoped_lock exit_lock(mutex_);
    inbound.socket = -1;
    inbound.done = true;
  });
  if (!thread.ok()) return inbound_.pop_back();
  inbound.thread = std::move(*thread);
  ++unauthenticated_;
}

void Acceptor::authenticate_and_serve(InboundConnection& inbound, Connection& connection) {
  connection.set_timeouts({.deadline = Clock::now() + kHandshakeTimeout});
  const Result<bool> for_session = server_handshake(connection, options_);
  {
    const std::scoped_lock lock(mutex_);
    --unauthenticated_;
    if (!for_session.ok()) return log_rejection(connection, for_session.error());
    if (*for_session) inbound.socket = -1;
  }
  if (*for_session) return handlers_.on_session(std::move(connection).into_stream());
  serve(connection);
}

void Acceptor::serve(Connection& connection) const {
  Result<Message> message = choose_transport(connection);
  for (; message.ok(); message = next_request(connection)) {
    const Status served = handlers_.on_request(connection, *message);
    if (!served.ok()) {
      connection.set_timeouts(
          {.idle_timeout = connection.is_broken() ? Clock::duration() : kStallTimeout});
      static_cast<void>(
          connection.send(wire::ErrorReply{served.error().code, served.error().message}));
    }
    if (connection.is_broken()) return;
  }
}

Result<Message> Acceptor::choose_transport(Connection& connection) const {
  TIFFIN_LET(first, next_request(connection));
  if (first.type != UseUcx::kType && first.type != UcxTestResult::kType) {
    count_transport(connection,
                    invalid("the caller did not ask for UCX; a node needs --transport ucx, and "
                            "a client plaintext=True or TIFFIN_PLAINTEXT=1"));
    return std::move(first);
  }
  const Status uses_ucx = accept_ucx(connection, options_.ucx, first);
  if (connection.is_broken()) return uses_ucx.error();
  count_transport(connection, uses_ucx);
  return next_request(connection);
}

void Acceptor::count_transport(const Connection& connection, const Status& uses_ucx) const {
  if (options_.ucx_monitor) options_.ucx_monitor->count(connection.peer(), uses_ucx);
}

// A caller that disconnected or timed out during the handshake is not logged.
void Acceptor::log_rejection(const Connection& connection, const Error& error) {
  if (connection.is_broken() || !rejection_log_throttle_.allow()) return;
  log_warning("a caller from {} is refused: {}", connection.peer(), error.message);
}

}  // namespace tiffin::transport

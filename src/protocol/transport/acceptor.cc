#include "protocol/transport/acceptor.h"

#include "protocol/transport/ucx_handshake.h"
#include "util/fiber/fiber_pool.h"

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

void Acceptor::set_keyring(std::shared_ptr<const Keyring> keyring) {
  const std::scoped_lock lock(mutex_);
  keyring_ = std::move(keyring);
}

std::shared_ptr<const Keyring> Acceptor::keyring() {
  const std::scoped_lock lock(mutex_);
  return keyring_;
}

Status Acceptor::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  TIFFIN_TRY(listener_->listen());
  TIFFIN_LET(thread, start_thread("tiffin-accept", [this] {
               for (auto next = listener_->accept(); next.socket; next = listener_->accept())
                 start_serving(std::move(next));
             }));
  thread_ = std::move(thread);
  return {};
}

void Acceptor::stop() {
  if (!thread_.joinable()) return;
  listener_->shut_down();
  thread_.join();
  listener_.reset();
  std::unique_lock lock(mutex_);
  for (Socket* const socket : inbound_) {
    if (socket != nullptr) socket->shut_down();
  }
  all_closed_.wait(lock, [&] { return inbound_.empty(); });
}

void Acceptor::start_serving(ServerSocket::Accepted accepted) {
  const auto connection =
      std::make_shared<Connection>(std::move(accepted.socket), std::move(accepted.peer));
  const std::scoped_lock lock(mutex_);
  if (inbound_.size() >= kMaxConnections || unauthenticated_ >= kMaxUnauthenticated) return;
  const auto inbound = inbound_.insert(inbound_.end(), &connection->socket());
  const Status started = spawn_idle_fiber([this, inbound, connection] {
    {
      Connection own = std::move(*connection);
      authenticate_and_serve(inbound, own);
      const std::scoped_lock close_lock(mutex_);
      *inbound = nullptr;
    }
    // stop() returns only after the connection is destroyed, since UCX's state refers to the arena.
    const std::scoped_lock exit_lock(mutex_);
    inbound_.erase(inbound);
    if (inbound_.empty()) all_closed_.notify_all();
  });
  if (started.ok()) {
    ++unauthenticated_;
  } else {
    inbound_.erase(inbound);
  }
}

void Acceptor::authenticate_and_serve(Inbound inbound, Connection& connection) {
  connection.set_timeouts({.deadline = Clock::now() + kHandshakeTimeout});
  const Result<bool> for_session = server_handshake(connection, options_, *keyring());
  {
    const std::scoped_lock lock(mutex_);
    --unauthenticated_;
    if (!for_session.ok()) return log_rejection(connection, for_session.error());
    if (*for_session) *inbound = nullptr;
  }
  if (!*for_session) return serve(connection);
  const Caller caller = connection.caller();
  handlers_.on_session(std::move(connection).into_stream(), caller);
}

void Acceptor::serve(Connection& connection) {
  Result<Message> message = choose_transport(connection);
  for (; message.ok() && keyring()->still_accepts(connection.caller());
       message = next_request(connection)) {
    Status served;
    run_on_fiber([&] { served = handlers_.on_request(connection, *message); });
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

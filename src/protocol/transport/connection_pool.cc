#include "protocol/transport/connection_pool.h"

#include <poll.h>

#include <cerrno>

#include "protocol/transport/endpoint.h"
#include "protocol/transport/ucx_handshake.h"

namespace tiffin::transport {
namespace {

constexpr std::chrono::seconds kHealthTtl{3};
// Well below the peer's idle timeout, since a close by the peer could lose a request.
constexpr std::chrono::seconds kMaxPoolIdleTime{30};
constexpr std::size_t kMaxIdleConnections = 16;
constexpr std::chrono::seconds kUcxRetryInterval{60};

// Returns the errno of the connection attempt, or 0.
Result<int> await_connected(Connection& connection) {
  for (short events = 0; events == 0;) {
    TIFFIN_LET(seen, connection.wait_for_events(POLLOUT));
    events = seen;
  }
  return connection.socket().connect_error();
}

bool is_reusable(const Connection& connection) {
  return connection.socket().wait(POLLIN | POLLRDHUP, -1, Time()) == 0;
}

}  // namespace

Status ConnectionPool::with_connection(const std::string& address, const Timeouts& timeouts,
                                       const std::function<Status(Connection&)>& exchange) {
  const std::uint64_t secret_changes = secret_changes_;
  std::unique_ptr<Connection> connection = acquire_idle(address);
  if (!connection) {
    TIFFIN_LET(opened, dial(address, timeouts, false));
    connection = std::move(opened);
  }
  connection->set_timeouts(timeouts);
  const Status outcome = exchange(*connection);
  if (!connection->is_broken()) {
    connection->set_timeouts({});
    record_health(address, Health::kHealthy, std::move(connection), secret_changes);
  } else if (!outcome.ok() && outcome.error().code != Code::kCancelled) {
    record_health(address, Health::kUnresponsive);
  }
  return outcome;
}

Result<std::unique_ptr<Connection>> ConnectionPool::dial(const std::string& address,
                                                         const Timeouts& timeouts,
                                                         bool for_session) {
  Health health = Health::kUnresponsive;
  const auto attempt = [&]() -> Result<std::unique_ptr<Connection>> {
    TIFFIN_LET(endpoint, Endpoint::parse(address));
    TIFFIN_LET(candidates, resolve(endpoint));
    int cause = 0;
    for (const IpAddress& candidate : candidates) {
      TIFFIN_LET(socket, Network::current().connect(candidate));
      auto connection = std::make_unique<Connection>(std::move(socket), address);
      connection->set_timeouts(timeouts);
      TIFFIN_LET(connected, await_connected(*connection));
      cause = connected;
      if (cause != 0) continue;
      const Status handshake = open(*connection, for_session);
      if (handshake.ok()) return connection;
      if (!connection->is_broken()) health = Health::kIncompatible;
      return handshake.error();
    }
    if (cause == ECONNREFUSED) health = Health::kConnectionRefused;
    errno = cause;
    Error error = errno_error(fmt::format("connect to {}", address));
    error.message += "; check that a node runs there with --listen, and the network";
    return error;
  };
  Result<std::unique_ptr<Connection>> connection = attempt();
  if (!connection.ok() && connection.error().code != Code::kCancelled)
    record_health(address, health);
  return connection;
}

Status ConnectionPool::open(Connection& connection, bool for_session) {
  TIFFIN_LET(offers_ucx, client_handshake(connection, options(), for_session));
  if (for_session || !options_.ucx) return {};
  Status uses_ucx = offers_ucx ? try_ucx(connection)
                               : invalid("that node does not offer UCX; give it --transport ucx");
  if (connection.is_broken()) return uses_ucx;
  if (options_.ucx_monitor) {
    options_.ucx_monitor->count(connection.peer(), uses_ucx);
  } else if (offers_ucx && !uses_ucx.ok() && fallback_log_throttle_.allow()) {
    log_warning("the connection to {} uses TCP instead of UCX: {}", connection.peer(),
                uses_ucx.error().message);
  }
  return {};
}

Status ConnectionPool::try_ucx(Connection& connection) {
  std::unique_lock lock(mutex_);
  const Peer& known = peers_[connection.peer()];
  const std::string failure = Clock::now() < known.retry_ucx_at ? known.ucx_failure : "";
  lock.unlock();
  if (!failure.empty()) {
    TIFFIN_TRY(connection.send(UcxTestResult{failure}));
    return Error{Code::kUnavailable, failure};
  }
  Status requested = request_ucx(connection, options_.ucx);
  if (requested.ok() || connection.is_broken()) return requested;
  lock.lock();
  Peer& peer = peers_[connection.peer()];
  peer.ucx_failure = requested.error().message;
  peer.retry_ucx_at = Clock::now() + kUcxRetryInterval;
  return requested;
}

ConnectionOptions ConnectionPool::options() {
  const std::scoped_lock lock(mutex_);
  return options_;
}

void ConnectionPool::set_secret(const std::string& secret) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(options_.secret, secret) != secret) ++secret_changes_;
}

Health ConnectionPool::health(const std::string& address) {
  const std::scoped_lock lock(mutex_);
  const auto peer = peers_.find(address);
  const bool known = peer != peers_.end() && Clock::now() - peer->second.updated_at < kHealthTtl;
  return known ? peer->second.health : Health::kHealthy;
}

std::unique_ptr<Connection> ConnectionPool::acquire_idle(const std::string& address) {
  while (true) {
    std::unique_lock lock(mutex_);
    std::vector<IdleConnection>& idle = peers_[address].idle;
    if (idle.empty()) return nullptr;
    IdleConnection last = std::move(idle.back());
    idle.pop_back();
    lock.unlock();
    if (Clock::now() - last.since < kMaxPoolIdleTime && last.secret_changes == secret_changes_ &&
        is_reusable(*last.connection))
      return std::move(last.connection);
  }
}

void ConnectionPool::record_health(const std::string& address, Health health,
                                   std::unique_ptr<Connection> to_reuse,
                                   std::uint64_t secret_changes) {
  std::vector<IdleConnection> closing;  // Declared first, so that they close outside the lock.
  const Time now = Clock::now();
  const std::scoped_lock lock(mutex_);
  Peer& peer = peers_[address];
  peer.health = health;
  peer.updated_at = now;
  // After a network partition, each idle connection would otherwise time out in turn.
  if (health != Health::kHealthy) closing.swap(peer.idle);
  if (to_reuse && peer.idle.size() < kMaxIdleConnections)
    peer.idle.push_back({std::move(to_reuse), now, secret_changes});
  if (now - last_pruned_ < kMaxPoolIdleTime) return;
  last_pruned_ = now;
  for (auto& [name, other] : peers_) {
    for (IdleConnection& idle : other.idle) {
      if (now - idle.since >= kMaxPoolIdleTime) closing.push_back(std::move(idle));
    }
    std::erase_if(other.idle, [](const IdleConnection& idle) { return !idle.connection; });
  }
  std::erase_if(peers_, [&](const auto& entry) {
    return now - entry.second.updated_at > kMaxPoolIdleTime && now >= entry.second.retry_ucx_at;
  });
}

}  // namespace tiffin::transport

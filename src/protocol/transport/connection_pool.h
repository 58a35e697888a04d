// A thread-safe pool of connections to nodes, which also tracks the recent health of each node.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "protocol/transport/handshake.h"
#include "util/log.h"

namespace tiffin::transport {

enum class Health : std::uint8_t {
  kHealthy,            // Also if nothing is known.
  kUnresponsive,       // The node may still be running, with all its values.
  kConnectionRefused,  // The node is not running, or a firewall rejects connections.
  kIncompatible,       // The node replies, but has another token or protocol version.
};

class ConnectionPool {
 public:
  explicit ConnectionPool(ConnectionOptions options) : options_(std::move(options)) {}

  // Runs `exchange` on a connection to HOST:PORT. The connection is reused afterwards, so
  // `exchange` must either complete its request and reply, or mark the connection as broken.
  Status with_connection(const std::string& address, const Timeouts& timeouts,
                         const std::function<Status(Connection&)>& exchange);
  Result<std::unique_ptr<Connection>> dial(const std::string& address, const Timeouts& timeouts,
                                           bool for_session);

  ConnectionOptions options();
  // Later requests present this secret. Connections that were opened with another are not reused.
  void set_secret(const std::string& secret);

  // A failure is reported for a few seconds, or until a request succeeds.
  Health health(const std::string& address);

 private:
  struct IdleConnection {
    std::unique_ptr<Connection> connection;
    Time since;
    std::uint64_t secret_changes;  // Their number before the connection was opened.
  };
  struct Peer {
    std::vector<IdleConnection> idle;  // Oldest first.
    Health health = Health::kHealthy;
    Time updated_at;
    // Why UCX last failed. Until `retry_ucx_at`, new connections use TCP without testing UCX.
    std::string ucx_failure;
    Time retry_ucx_at;
  };

  Status open(Connection& connection, bool for_session);
  Status try_ucx(Connection& connection);
  std::unique_ptr<Connection> acquire_idle(const std::string& address);
  void record_health(const std::string& address, Health health,
                     std::unique_ptr<Connection> to_reuse = nullptr,
                     std::uint64_t secret_changes = 0);

  ConnectionOptions options_;  // Only its secret changes, under the mutex.
  std::atomic<std::uint64_t> secret_changes_ = 0;
  LogThrottle fallback_log_throttle_;
  std::mutex mutex_;
  std::map<std::string, Peer> peers_;
  Time last_pruned_ = Clock::now();
};

}  // namespace tiffin::transport

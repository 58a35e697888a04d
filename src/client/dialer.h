// Reconnector owns a client's current session, and opens a new one after the node has restarted or
// the process has forked. It is thread-safe.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "client/connection.h"
#include "util/log.h"

namespace tiffin::client {

class Dialer : public std::enable_shared_from_this<Dialer> {
 public:
  Dialer(std::string address, const ClientOptions& options)
      : address_(std::move(address)), options_(options) {}

  const ClientOptions& options() const { return options_; }
  Result<std::shared_ptr<Connection>> connection(const Deadline& deadline);
  void close();

 private:
  struct Current {
    std::mutex mutex;
    std::shared_ptr<Connection> connection;
  };

  void drop(const std::weak_ptr<Connection>& ended);
  void log_disconnect(Connection& connection);

  std::string address_;
  ClientOptions options_;
  std::atomic<bool> closed_ = false;
  LogThrottle log_throttle_;
  std::atomic<bool> has_logged_disconnect_ = false;
  PerProcess<Current> current_;
};

}  // namespace tiffin::client

// Reconnector owns a client's current session, and opens a new one after the node has restarted or
// the process has forked. It is thread-safe.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "client/session.h"
#include "util/log.h"

namespace tiffin::client {

class Reconnector : public std::enable_shared_from_this<Reconnector> {
 public:
  Reconnector(std::string address, const ClientOptions& options)
      : address_(std::move(address)), options_(options) {}

  const ClientOptions& options() const { return options_; }
  Result<std::shared_ptr<Session>> session(const Deadline& deadline);
  void close();

 private:
  struct Current {
    std::mutex mutex;
    std::shared_ptr<Session> session;
  };

  void drop(const std::weak_ptr<Session>& ended);
  void log_disconnect(Session& session);

  std::string address_;
  ClientOptions options_;
  std::atomic<bool> closed_ = false;
  LogThrottle log_throttle_;
  std::atomic<bool> has_logged_disconnect_ = false;
  PerProcess<Current> current_;
};

}  // namespace tiffin::client

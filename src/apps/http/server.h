// The node's HTTP server. It uses libmicrohttpd, with a thread for each connection.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

#include "apps/http/access.h"
#include "apps/http/certificate.h"
#include "apps/http/route.h"
#include "util/fd.h"

struct MHD_Daemon;

namespace tiffin::http {

struct ServerOptions {
  std::string listen;             // HOST:PORT. Port 0 picks a free port.
  std::string token;              // If empty, no token is required.
  bool allows_own_user = false;   // On loopback, this process's user needs no token.
  bool allows_plaintext = false;  // Allows serving without TLS beyond loopback.
  std::string cert_file;  // PEM. With the key, it turns TLS on. Both are read for each connection.
  std::string key_file;
};

class Server {
 public:
  // Binds the port. Connections are refused until start().
  static Result<std::unique_ptr<Server>> bind(const ServerOptions& options);
  Server() = default;
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { stop(); }

  // Everything that the handlers use must stay alive until stop().
  Status start(std::vector<Route> routes);
  // Cancels the handlers, waits up to a second for their responses, and closes all connections.
  void stop();

  const std::string& url() const { return url_; }
  const std::string& token() const { return access_.token; }

 private:
  struct Callbacks;

  Fd socket_;
  std::string url_;
  AccessPolicy access_;
  std::unique_ptr<Certificate> certificate_;  // Null without TLS. Used by the accepting thread.
  std::vector<Route> routes_;
  std::stop_source stopping_;
  MHD_Daemon* daemon_ = nullptr;

  std::mutex mutex_;
  std::condition_variable request_ended_;
  std::size_t open_requests_ = 0;  // Guarded by mutex_.
};

}  // namespace tiffin::http

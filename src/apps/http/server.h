// The node's HTTP port: libmicrohttpd, with a thread for each connection.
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
  std::string listen;             // HOST:PORT. Port 0 is any that is free.
  std::string token;              // Empty: none is asked for.
  bool admits_own_user = false;   // On loopback, this process's user needs no token.
  bool allows_plaintext = false;  // Beyond loopback, TLS is needed without it.
  std::string cert_file;  // PEM. With the key, it turns TLS on. Both are read for each connection.
  std::string key_file;
};

class Server {
 public:
  // Takes the port, and refuses connections until start().
  static Result<std::unique_ptr<Server>> bind(const ServerOptions& options);
  Server() = default;
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { stop(); }

  // What the handlers use must live until stop().
  Status start(std::vector<Route> routes);
  // Tells the handlers to end, gives their answers a second to leave, and closes all connections.
  void stop();

  const std::string& url() const { return url_; }
  const std::string& token() const { return access_.token; }

 private:
  struct Callbacks;

  Fd socket_;
  std::string url_;
  Access access_;
  std::unique_ptr<Certificate> certificate_;  // Null without TLS. For the thread that accepts.
  std::vector<Route> routes_;
  std::stop_source stopping_;
  MHD_Daemon* daemon_ = nullptr;

  std::mutex mutex_;
  std::condition_variable request_ended_;
  std::size_t open_requests_ = 0;  // Under mutex_.
};

}  // namespace tiffin::http

// The node's listening Unix socket.
#pragma once

#include <memory>
#include <string>

#include "util/fd.h"

namespace tiffin::node {

// A node claims its path with a lock on PATH.lock, so that the socket of a killed node is replaced
// and that of a running node never is.
class Listener {
 public:
  // An empty `path` selects a random abstract address.
  static Result<std::unique_ptr<Listener>> open(const std::string& path, unsigned mode);
  Listener() = default;
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  const std::string& address() const { return address_; }
  const Fd& socket() const { return socket_; }

  // Returns an invalid Fd if no client is waiting.
  Result<Fd> accept() const;
  // An abstract address has no file permissions, so it admits only the node's own user.
  bool admits(const Fd& client) const;

 private:
  Status claim_path();

  std::string address_;
  std::string absolute_path_;  // Empty for an abstract address.
  Fd lock_;
  Fd socket_;
  bool made_socket_file_ = false;
};

}  // namespace tiffin::node

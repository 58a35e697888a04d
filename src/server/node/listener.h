#pragma once

#include <memory>
#include <string>

#include "util/fd.h"

namespace tiffin::node {

// A listening socket. A path is claimed by a lock on PATH.lock, so that the socket of a killed node
// is replaced and that of a running one never is.
class Listener {
 public:
  // An empty `path` makes up an abstract address.
  static Result<std::unique_ptr<Listener>> open(const std::string& path, unsigned mode);
  Listener() = default;
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  const std::string& address() const { return address_; }
  const Fd& socket() const { return socket_; }

  // An invalid Fd if nobody is waiting.
  Result<Fd> accept() const;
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

// Creates and connects Unix sockets. An address is a path, or "@name" in the abstract namespace.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <string_view>

#include "util/fd.h"

namespace tiffin::wire {

struct SocketAddress {
  static Result<SocketAddress> parse(std::string_view address);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }
  // Such a socket has no file permissions, so both ends check the other's user.
  bool is_abstract() const { return name.sun_path[0] == '\0'; }

  sockaddr_un name{};
  socklen_t length = 0;
};

// The socket is non-blocking.
Result<Fd> make_socket();

// Fails at once if nothing listens. Unless `trust_any_user` is set, a listener under a shared
// folder (see find_shared_folder()) must belong to this user or to root.
Result<Fd> connect_to(std::string_view address, bool trust_any_user = false);

// The pid is 0 if the peer is in a PID namespace that this process cannot see. If the peer is
// unknown, no user has the uid.
ucred peer_of(const Fd& socket);
bool peer_is_same_user(const Fd& socket);

}  // namespace tiffin::wire

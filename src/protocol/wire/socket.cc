#include "protocol/wire/socket.h"

#include <unistd.h>

#include <cerrno>
#include <cstddef>

#include "protocol/wire/socket_path.h"

namespace tiffin::wire {

ucred peer_of(const Fd& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0) return peer;
  return {0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};
}

Result<SocketAddress> SocketAddress::parse(std::string_view address) {
  SocketAddress parsed;
  if (address.find("://") != std::string_view::npos) {
    return invalid("'{}' is not a socket path; a node on the network is tcp://HOST:PORT",
                   printable(address));
  }
  if (address.empty() || address.find('\0') != std::string_view::npos) {
    return invalid("'{}' is not an address; give the path of a node's socket", printable(address));
  }
  if (address.size() >= sizeof parsed.name.sun_path) {
    return invalid("the socket path '{}' has {} bytes and Linux allows {}; choose a shorter one",
                   printable(address), address.size(), sizeof parsed.name.sun_path - 1);
  }
  parsed.name.sun_family = AF_UNIX;
  address.copy(parsed.name.sun_path, address.size());
  if (address[0] == '@') parsed.name.sun_path[0] = '\0';
  parsed.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + address.size());
  return parsed;
}

Result<Fd> make_socket() {
  return Fd::open("create a socket",
                  [] { return ::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

Result<Fd> connect_to(std::string_view address, bool trust_any_user) {
  TIFFIN_LET(parsed, SocketAddress::parse(address));
  // The path is checked before connecting: a safe path stays safe, but an unsafe one could be made
  // to look safe afterwards.
  const std::optional<std::string> shared_folder = parsed.is_abstract() || trust_any_user
                                                       ? std::nullopt
                                                       : find_shared_folder(std::string(address));
  TIFFIN_LET(socket, make_socket());
  if (::connect(socket.get(), parsed.get(), parsed.length) != 0) {
    const int cause = errno;
    Error error = errno_error(fmt::format("connect to '{}'", printable(address)));
    if (cause == EACCES) {
      error.message += "; run as the node's user, or start it with a wider --socket-mode";
    } else if (cause == EAGAIN) {
      error.message += "; the node is not taking connections, so check that it is not stopped";
    } else {
      error.message += "; start a node there with `tiffin serve --socket PATH --memory SIZE`";
    }
    return error;
  }
  if (parsed.is_abstract() && !peer_is_same_user(socket)) {
    return fail(Code::kUnavailable, "'{}' belongs to another user; share a node by a socket path",
                printable(address));
  }
  if (const uid_t user = peer_of(socket).uid; shared_folder && user != 0 && user != ::geteuid()) {
    return fail(
        Code::kUnavailable,
        "another user (uid {}) listens on '{}', and others can write to '{}'; put the socket "
        "under folders that only their owners can write to, such as $XDG_RUNTIME_DIR or "
        "/run/tiffin",
        user, printable(address), printable(*shared_folder));
  }
  return std::move(socket);
}

bool peer_is_same_user(const Fd& socket) { return peer_of(socket).uid == ::geteuid(); }

}  // namespace tiffin::wire

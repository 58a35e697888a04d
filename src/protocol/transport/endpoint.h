// Parses and resolves TCP addresses, and creates sockets. All sockets are non-blocking.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "util/fd.h"

namespace tiffin::transport {

inline constexpr std::string_view kScheme = "tcp://";

struct Endpoint {
  // "HOST:PORT" or "[IPV6]:PORT".
  static Result<Endpoint> parse(std::string_view text);
  std::string text() const;

  std::string host;
  std::uint16_t port = 0;
};

struct IpAddress {
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  bool is_loopback() const;
  bool is_wildcard() const;
  // Returns the numeric form. An IPv4-mapped IPv6 address is given as IPv4.
  std::string host() const;
  std::uint16_t port() const;

  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
};

// Returns at least one address. For a host name, it blocks as long as the system's resolver does.
Result<std::vector<IpAddress>> resolve(const Endpoint& endpoint);

// Connections are refused until the socket listens.
Result<Fd> bind_to(const IpAddress& address, const Endpoint& endpoint);
IpAddress address_of(const Fd& socket);
IpAddress peer_of(const Fd& socket);
// Returns the name of the local network interface that has this address.
Result<std::string> interface_of(const IpAddress& address);

Result<Fd> make_socket(const IpAddress& address);
// Sets TCP_NODELAY, and keepalives that end the connection 30 s after the peer's host has gone.
void set_tcp_options(const Fd& socket);

}  // namespace tiffin::transport

#include "protocol/transport/endpoint.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include "util/thread_pool.h"

namespace tiffin::transport {
namespace {

void set_option(const Fd& socket, int level, int name, int value) {
  ::setsockopt(socket.get(), level, name, &value, sizeof value);
}

const sockaddr_in& as_v4(const IpAddress& address) {
  return *reinterpret_cast<const sockaddr_in*>(&address.storage);
}

const sockaddr_in6& as_v6(const IpAddress& address) {
  return *reinterpret_cast<const sockaddr_in6*>(&address.storage);
}

}  // namespace

Result<Endpoint> Endpoint::parse(std::string_view text) {
  constexpr std::size_t kMaxHostBytes = 253;
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const std::string_view port = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto is_allowed = [&](char character) {
    return std::isalnum(static_cast<unsigned char>(character)) != 0 ||
           std::string_view(bracketed ? ".:%-_" : ".-_").find(character) != std::string_view::npos;
  };
  Endpoint endpoint{std::string(host)};
  const auto parsed = std::from_chars(port.begin(), port.end(), endpoint.port);
  if (host.empty() || host.size() > kMaxHostBytes || !std::ranges::all_of(host, is_allowed) ||
      parsed.ec != std::errc() || parsed.ptr != port.end()) {
    return invalid("'{}' is not HOST:PORT; write it like 10.0.0.5:7420 or [::1]:7420",
                   printable(text));
  }
  return endpoint;
}

std::string Endpoint::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

bool IpAddress::is_loopback() const {
  const std::string digits = host();
  return digits.starts_with("127.") || digits == "::1";
}

std::string IpAddress::host() const {
  constexpr std::size_t kMappedV4At = 12;
  std::array<char, INET6_ADDRSTRLEN> text{};
  const in6_addr& v6 = as_v6(*this).sin6_addr;
  if (storage.ss_family == AF_INET) {
    ::inet_ntop(AF_INET, &as_v4(*this).sin_addr, text.data(), text.size());
  } else if (storage.ss_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&v6)) {
    ::inet_ntop(AF_INET, &v6.s6_addr[kMappedV4At], text.data(), text.size());
  } else if (storage.ss_family == AF_INET6) {
    ::inet_ntop(AF_INET6, &v6, text.data(), text.size());
  }
  return text.data();
}

bool IpAddress::is_wildcard() const {
  if (storage.ss_family == AF_INET) return as_v4(*this).sin_addr.s_addr == INADDR_ANY;
  return IN6_IS_ADDR_UNSPECIFIED(&as_v6(*this).sin6_addr);
}

std::uint16_t IpAddress::port() const {
  return ntohs(storage.ss_family == AF_INET ? as_v4(*this).sin_port : as_v6(*this).sin6_port);
}

Result<std::vector<IpAddress>> resolve(const Endpoint& endpoint) {
  addrinfo* found = nullptr;
  const auto look_up = [&](int flags) {
    const addrinfo hints{.ai_flags = AI_NUMERICSERV | flags, .ai_socktype = SOCK_STREAM};
    return ::getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints,
                         &found);
  };
  // Only a name needs the resolver, which blocks.
  int failure = look_up(AI_NUMERICHOST);
  if (failure != 0) TIFFIN_TRY(run_blocking([&] { failure = look_up(0); }));
  if (failure != 0) {
    return fail(Code::kUnavailable, "cannot resolve '{}': {}; check the name, or give an address",
                endpoint.host, ::gai_strerror(failure));
  }
  std::vector<IpAddress> addresses;
  for (const addrinfo* next = found; next != nullptr; next = next->ai_next) {
    IpAddress& address = addresses.emplace_back();
    address.length = next->ai_addrlen;
    std::memcpy(&address.storage, next->ai_addr, next->ai_addrlen);
  }
  ::freeaddrinfo(found);
  return addresses;
}

Result<Fd> make_socket(const IpAddress& address) {
  return Fd::open("create a socket", [&] {
    return ::socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
}

Result<Fd> bind_to(const IpAddress& address, const Endpoint& endpoint) {
  TIFFIN_LET(socket, make_socket(address));
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (::bind(socket.get(), address.get(), address.length) != 0) {
    Error error = errno_error(fmt::format("listen on {}", endpoint.text()));
    error.message += "; choose a free port, and an address of this host";
    return error;
  }
  return std::move(socket);
}

IpAddress address_of(const Fd& socket) {
  IpAddress bound;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&bound.storage), &bound.length);
  return bound;
}

IpAddress peer_of(const Fd& socket) {
  IpAddress peer;
  ::getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer.storage), &peer.length);
  return peer;
}

Result<std::string> interface_of(const IpAddress& address) {
  if (address.is_loopback()) return "lo";
  ifaddrs* all = nullptr;
  if (::getifaddrs(&all) != 0) return errno_error("list the network interfaces");
  std::string name;
  for (const ifaddrs* next = all; next != nullptr; next = next->ifa_next) {
    const int family = next->ifa_addr != nullptr ? next->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    IpAddress own;
    std::memcpy(&own.storage, next->ifa_addr,
                family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
    if (own.host() == address.host()) name = next->ifa_name;
  }
  ::freeifaddrs(all);
  if (name.empty()) {
    return invalid("no network interface has the address {}; see `ip address`", address.host());
  }
  return name.substr(0, name.find(':'));  // Strips an alias's suffix, as in eth0:1.
}

void set_tcp_options(const Fd& socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 30'000);
}

}  // namespace tiffin::transport

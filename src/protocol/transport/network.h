// The interface to the network: TCP sockets by default, or the substitute that an Env supplies.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>

#include "protocol/transport/endpoint.h"
#include "util/clock.h"

namespace tiffin::transport {

// One end of a non-blocking byte stream.
class Socket {
 public:
  virtual ~Socket() = default;

  // These are sendmsg(2) and recvmsg(2), including errno.
  virtual ssize_t send(std::span<iovec> iovecs) = 0;
  virtual ssize_t receive(std::span<iovec> iovecs) = 0;
  // Waits for one of poll's `events`, and returns those that occurred. It may return early, and
  // does when `other_descriptor` becomes readable. That may be -1.
  virtual short wait(short events, int other_descriptor, Time deadline) = 0;
  // Once a connecting socket is writable, returns the errno of the attempt, or 0.
  virtual int connect_error() = 0;
  // Ends the stream in both directions, and with it any wait. Thread-safe.
  virtual void shut_down() = 0;

  // Invalid on a substitute network, which therefore has no TLS, UCX, sendfile or sessions.
  Fd descriptor;
};

class ServerSocket {
 public:
  struct Accepted {
    std::unique_ptr<Socket> socket;  // Null after shut_down().
    std::string peer;
  };

  virtual ~ServerSocket() = default;

  virtual IpAddress address() const = 0;
  // Connections are refused until this is called.
  virtual Status listen() = 0;
  // Waits for the next connection.
  virtual Accepted accept() = 0;
  // Thread-safe.
  virtual void shut_down() = 0;
};

class Network {
 public:
  virtual ~Network() = default;
  // The network of the calling thread's Env.
  static Network& current();

  // Starts to connect. The socket becomes writable when the attempt has ended.
  virtual Result<std::unique_ptr<Socket>> connect(const IpAddress& address) = 0;
  // `endpoint` names the address in errors.
  virtual Result<std::unique_ptr<ServerSocket>> bind(const IpAddress& address,
                                                     const Endpoint& endpoint) = 0;
};

// These adopt a socket of the operating system: a connected one, and a bound one.
std::unique_ptr<Socket> adopt_socket(Fd socket);
std::unique_ptr<ServerSocket> adopt_server_socket(Fd socket);

}  // namespace tiffin::transport

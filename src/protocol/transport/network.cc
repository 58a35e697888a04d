#include "protocol/transport/network.h"

#include <array>
#include <cerrno>

#include "util/blocking.h"

namespace tiffin::transport {
namespace {

msghdr message_of(std::span<iovec> iovecs) {
  msghdr message{};
  message.msg_iov = iovecs.data();
  message.msg_iovlen = iovecs.size();
  return message;
}

class TcpSocket final : public Socket {
 public:
  explicit TcpSocket(Fd socket, int immediate_error = 0) : immediate_error_(immediate_error) {
    descriptor = std::move(socket);
  }

  ssize_t send(std::span<iovec> iovecs) override {
    const msghdr message = message_of(iovecs);
    return ::sendmsg(descriptor.get(), &message, MSG_NOSIGNAL);
  }

  ssize_t receive(std::span<iovec> iovecs) override {
    msghdr message = message_of(iovecs);
    return ::recvmsg(descriptor.get(), &message, 0);
  }

  short wait(short events, int other_descriptor, Time deadline) override {
    if (immediate_error_ != 0) return POLLERR;
    std::array<pollfd, 2> watched{{{descriptor.get(), events, 0}, {other_descriptor, POLLIN, 0}}};
    poll_until(watched, deadline);
    return watched[0].revents;
  }

  int connect_error() override {
    int error = immediate_error_;
    socklen_t size = sizeof error;
    if (error == 0) ::getsockopt(descriptor.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    return error;
  }

  void shut_down() override { ::shutdown(descriptor.get(), SHUT_RDWR); }

 private:
  const int immediate_error_;  // The errno of a connect(2) that failed at once.
};

class TcpServerSocket final : public ServerSocket {
 public:
  explicit TcpServerSocket(Fd socket) : socket_(std::move(socket)) {}

  IpAddress address() const override { return address_of(socket_); }

  Status listen() override {
    if (::listen(socket_.get(), SOMAXCONN) != 0) return errno_error("listen on the network");
    TIFFIN_LET(stop, EventFd::create());
    stop_ = std::move(stop);
    return {};
  }

  Accepted accept() override {
    constexpr std::chrono::milliseconds kPause{100};
    std::array<pollfd, 2> watched{{{stop_.fd().get(), POLLIN, 0}, {socket_.get(), POLLIN, 0}}};
    while (poll_until(watched, Time::max()), watched[0].revents == 0) {
      if (watched[1].revents == 0) continue;
      IpAddress peer;
      Result<Fd> socket = Fd::open("accept", [&] {
        return ::accept4(socket_.get(), reinterpret_cast<sockaddr*>(&peer.storage), &peer.length,
                         SOCK_NONBLOCK | SOCK_CLOEXEC);
      });
      if (socket.ok()) {
        set_tcp_options(*socket);
        return {adopt_socket(std::move(*socket)), peer.host()};
      }
      poll_until(std::span(watched).first(1), Clock::now() + kPause);  // Out of descriptors.
    }
    return {};
  }

  void shut_down() override { stop_.notify(); }

 private:
  Fd socket_;
  EventFd stop_;
};

class TcpNetwork final : public Network {
 public:
  Result<std::unique_ptr<Socket>> connect(const IpAddress& address) override {
    TIFFIN_LET(socket, make_socket(address));
    set_tcp_options(socket);
    const bool has_begun =
        ::connect(socket.get(), address.get(), address.length) == 0 || errno == EINPROGRESS;
    const int error = has_begun ? 0 : errno;
    return std::unique_ptr<Socket>(std::make_unique<TcpSocket>(std::move(socket), error));
  }

  Result<std::unique_ptr<ServerSocket>> bind(const IpAddress& address,
                                             const Endpoint& endpoint) override {
    TIFFIN_LET(socket, bind_to(address, endpoint));
    return adopt_server_socket(std::move(socket));
  }
};

}  // namespace

Network& Network::current() {
  if (Env* const env = Env::substitute()) return env->network();
  static auto* const tcp = new TcpNetwork;  // Never destroyed, for threads that outlive main.
  return *tcp;
}

std::unique_ptr<Socket> adopt_socket(Fd socket) {
  return std::make_unique<TcpSocket>(std::move(socket));
}

std::unique_ptr<ServerSocket> adopt_server_socket(Fd socket) {
  return std::make_unique<TcpServerSocket>(std::move(socket));
}

}  // namespace tiffin::transport

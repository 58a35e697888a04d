// MessageProxy stands between the nodes of a cluster and everything that connects to them. It
// counts the serial rounds of messages, and can hold messages back. The nodes must use plaintext.
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <condition_variable>
#include <list>

#include "server/cluster/common/messages.h"
#include "test_cluster.h"

namespace tiffin::test {

class MessageProxy {
 public:
  MessageProxy() = default;
  MessageProxy(const MessageProxy&) = delete;
  MessageProxy& operator=(const MessageProxy&) = delete;
  ~MessageProxy() {
    release_payloads();
    std::unique_lock lock(mutex_);
    is_closing_ = true;
    for (const int socket : sockets_) ::shutdown(socket, SHUT_RDWR);
    lock.unlock();
    threads_.clear();
    for (const int socket : sockets_) ::close(socket);
  }

  // Makes a node listen on a port of its own, and advertise a port of the proxy.
  NodeOptions in_front_of(NodeOptions options) {
    const int listener = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    sockaddr_in address = loopback(0);
    socklen_t length = sizeof address;
    if (::bind(listener, as_generic(address), length) != 0 || ::listen(listener, SOMAXCONN) != 0 ||
        ::getsockname(listener, as_generic(address), &length) != 0)
      throw std::runtime_error("the proxy cannot listen");
    const std::uint16_t node_port = free_port();
    options.network.listen = fmt::format("127.0.0.1:{}", node_port);
    options.network.advertise = fmt::format("127.0.0.1:{}", ntohs(address.sin_port));
    options.network.plaintext = true;
    const std::scoped_lock lock(mutex_);
    sockets_.push_back(listener);
    threads_.emplace_back([=, this] { accept_all(listener, node_port); });
    return options;
  }

  // Starts a new count. A request is one round later than the latest request that has been
  // answered. That overcounts parallel requests whose threads start late, so the proxy holds each
  // round until it has the number of requests in `round_sizes`. Holding cannot hide a serial round:
  // its request would never arrive, and the proxy would give up and count it.
  void start_counting(std::deque<std::size_t> round_sizes = {}) {
    const std::scoped_lock lock(mutex_);
    round_sizes_ = std::move(round_sizes);
    answered_round_ = rounds_before_payload_ = requests_ = 0;
  }
  // The most rounds that any request for a payload came after. A connection's handshake is not
  // counted, since connections are pooled.
  std::size_t rounds_before_payload() { return locked(rounds_before_payload_); }
  // All requests since start_counting(), except those for payloads.
  std::size_t requests() { return locked(requests_); }

  // Holds the replies to reads, after their nodes have sent them.
  void hold_payloads() {
    const std::scoped_lock lock(mutex_);
    holds_payloads_ = true;
  }
  std::size_t held_payloads() { return locked(held_payloads_); }
  void release_payloads() {
    const std::scoped_lock lock(mutex_);
    holds_payloads_ = false;
    held_payloads_ = 0;
    changed_.notify_all();
  }

 private:
  // The latest request on a connection.
  struct Exchange {
    bool is_read = false;
    std::size_t round = 0;  // 0 unless it is a request between members.
    bool has_reply = false;
  };

  static sockaddr_in loopback(std::uint16_t port) {
    return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  }
  static sockaddr* as_generic(sockaddr_in& address) {
    return reinterpret_cast<sockaddr*>(&address);
  }
  // The port is below the kernel's ephemeral range, so no outgoing connection takes it first.
  static std::uint16_t free_port() {
    while (true) {
      const transport::Endpoint endpoint{
          "127.0.0.1", static_cast<std::uint16_t>(20000 + (std::random_device()() % 12000))};
      if (transport::bind_to(must(transport::resolve(endpoint))[0], endpoint).ok())
        return endpoint.port;
    }
  }
  static bool send_all(int socket, std::string_view bytes) {
    return ::send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
  }
  static bool receive_all(int socket, void* buffer, std::size_t size) {
    return size == 0 || ::recv(socket, buffer, size, MSG_WAITALL) == static_cast<ssize_t>(size);
  }
  std::size_t locked(const std::size_t& value) {
    const std::scoped_lock lock(mutex_);
    return value;
  }

  void accept_all(int listener, std::uint16_t node_port) {
    std::list<Exchange> exchanges;
    std::vector<std::jthread> threads;
    for (int caller = 0; (caller = ::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      const int node = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
      sockaddr_in address = loopback(node_port);
      const bool is_connected = ::connect(node, as_generic(address), sizeof address) == 0;
      const std::scoped_lock lock(mutex_);
      for (const int on = 1; const int socket : {caller, node}) {
        sockets_.push_back(socket);
        ::setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        if (!is_connected || is_closing_) ::shutdown(socket, SHUT_RDWR);
      }
      Exchange& exchange = exchanges.emplace_back();
      threads.emplace_back([=, this, &exchange] { forward_requests(caller, node, exchange); });
      threads.emplace_back([=, this, &exchange] { forward_replies(node, caller, exchange); });
    }
  }

  void forward_requests(int caller, int node, Exchange& exchange) {
    for (wire::FrameHeader header{}; receive_all(caller, &header, sizeof header);) {
      std::string frame(sizeof header + header.body_bytes, '\0');
      std::memcpy(frame.data(), &header, sizeof header);
      if (!receive_all(caller, &frame[sizeof header], header.body_bytes)) break;
      on_request(header.type, exchange);
      if (!send_all(node, frame)) break;
    }
    ::shutdown(node, SHUT_RDWR);
  }

  void on_request(wire::Type type, Exchange& exchange) {
    std::unique_lock lock(mutex_);
    exchange = {.is_read = type == transport::Read::kType};
    if (exchange.is_read)
      rounds_before_payload_ = std::max(rounds_before_payload_, answered_round_);
    // The requests between members are numbered from DirectoryLookup on.
    if (type < cluster::DirectoryLookup::kType) return;
    ++requests_;
    exchange.round = answered_round_ + 1;
    if (round_sizes_.empty()) return;
    const std::size_t rounds_left = round_sizes_.size();
    const auto is_released = [&] { return round_sizes_.size() < rounds_left; };
    if (--round_sizes_.front() > 0 && changed_.wait_for(lock, 20s, is_released)) return;
    round_sizes_.pop_front();
    changed_.notify_all();
  }

  // Until a reply starts, sends keepalives, so that no timeout causes a retry that would be
  // counted.
  void await_reply(int node, int caller, const Exchange& exchange) {
    for (pollfd socket{node, POLLIN, 0}; ::poll(&socket, 1, 100) == 0;) {
      const std::scoped_lock lock(mutex_);
      if (exchange.has_reply) continue;
      if (exchange.is_read) send_all(caller, wire::encode_frame(0, transport::ReadChunk{}));
      if (exchange.round > 0) send_all(caller, wire::encode_frame(0, wire::Progress{}));
    }
  }

  void forward_replies(int node, int caller, Exchange& exchange) {
    std::string buffer(256 * kKiB, '\0');
    while (true) {
      await_reply(node, caller, exchange);
      const ssize_t count = ::recv(node, buffer.data(), buffer.size(), 0);
      if (count <= 0) break;
      std::unique_lock lock(mutex_);
      exchange.has_reply = true;
      answered_round_ = std::max(answered_round_, exchange.round);
      if (exchange.is_read && holds_payloads_) {
        ++held_payloads_;
        changed_.wait(lock, [&] { return !holds_payloads_; });
      }
      lock.unlock();
      if (!send_all(caller, {buffer.data(), static_cast<std::size_t>(count)})) break;
    }
    ::shutdown(caller, SHUT_RDWR);
  }

  std::mutex mutex_;  // Guards all below, and each Exchange.
  std::condition_variable changed_;
  std::deque<std::size_t> round_sizes_;
  std::size_t answered_round_ = 0;
  std::size_t rounds_before_payload_ = 0;
  std::size_t requests_ = 0;
  bool holds_payloads_ = false;
  std::size_t held_payloads_ = 0;
  bool is_closing_ = false;
  std::vector<int> sockets_;
  std::vector<std::jthread> threads_;
};

}  // namespace tiffin::test

#include "network.h"

#include <netinet/in.h>

#include <cerrno>
#include <cstring>
#include <list>

namespace tiffin::simulation {
namespace {

constexpr std::uint32_t kFirstAddress = (10U << 24U) + 1;

HostId host_at(const transport::IpAddress& address) {
  sockaddr_in v4{};
  std::memcpy(&v4, &address.storage, sizeof v4);
  return ntohl(v4.sin_addr.s_addr) - kFirstAddress;
}

}  // namespace

std::string address_of(HostId host) {
  return fmt::format("10.0.{}.{}:7420", (host + 1) / 256, (host + 1) % 256);
}

struct SimulatedNetwork::End {
  struct Segment {
    Time arrives_at;
    std::string bytes;
    std::size_t consumed = 0;
  };

  // When a read can next return something.
  Time readable_at() const { return incoming.empty() ? closes_at : incoming.front().arrives_at; }
  void notify(Time time) const {
    if (waiter != nullptr) waiter->wake_at(time);
  }

  HostId host = 0;
  std::weak_ptr<End> peer;
  std::list<Segment> incoming;
  Time connects_at = Time::max();
  Time closes_at = Time::max();  // When the peer's close arrives.
  int connect_error = 0;
  bool has_sent_handshake = false;
  SimulatedThread* waiter = nullptr;
};

class SimulatedNetwork::SimulatedSocket final : public transport::Socket {
 public:
  SimulatedSocket(SimulatedNetwork& network, std::shared_ptr<End> end)
      : network_(network), scheduler_(network.scheduler_), end_(std::move(end)) {}
  ~SimulatedSocket() override { network_.close(*end_, {}); }

  ssize_t send(std::span<iovec> iovecs) override {
    SimulatedThread::current().process().step();
    if (scheduler_.now() >= end_->closes_at) return errno = EPIPE, -1;
    std::string bytes;
    for (const iovec& part : iovecs) bytes.append(static_cast<char*>(part.iov_base), part.iov_len);
    const ssize_t size = std::ssize(bytes);
    scheduler_.record(bytes.size());
    if (std::exchange(end_->has_sent_handshake, true)) ++network_.messages;
    const std::shared_ptr<End> peer = end_->peer.lock();
    if (!peer || peer->closes_at != Time::max()) return size;
    Time arrives_at = network_.arrival(end_->host, peer->host);
    if (!peer->incoming.empty())
      arrives_at = std::max(arrives_at, peer->incoming.back().arrives_at);
    peer->incoming.push_back({arrives_at, std::move(bytes)});
    peer->notify(arrives_at);
    return size;
  }

  ssize_t receive(std::span<iovec> iovecs) override {
    if (scheduler_.now() < end_->readable_at()) return errno = EAGAIN, -1;
    if (end_->incoming.empty()) return 0;
    End::Segment& segment = end_->incoming.front();
    const std::size_t size = segment.bytes.copy(static_cast<char*>(iovecs[0].iov_base),
                                                iovecs[0].iov_len, segment.consumed);
    segment.consumed += size;
    if (segment.consumed == segment.bytes.size()) end_->incoming.pop_front();
    return static_cast<ssize_t>(size);
  }

  // The send buffer has no limit, so a connected socket is always writable.
  short wait(short events, int /*other_descriptor*/, Time deadline) override {
    const auto ready_at = [&] {
      return (events & POLLOUT) != 0 ? end_->connects_at : end_->readable_at();
    };
    SimulatedThread& thread = SimulatedThread::current();
    const Time until = std::min(ready_at(), thread.process().machine.to_true(deadline));
    if (until > scheduler_.now()) {
      end_->waiter = &thread;
      thread.park_until(until);
      end_->waiter = nullptr;
    }
    return scheduler_.now() >= ready_at() ? events : short{0};
  }

  int connect_error() override { return end_->connect_error; }

  void shut_down() override {
    network_.close(*end_, {});
    end_->notify(end_->closes_at = scheduler_.now());
  }

 private:
  SimulatedNetwork& network_;
  Scheduler& scheduler_;
  std::shared_ptr<End> end_;
};

class SimulatedNetwork::SimulatedServerSocket final : public transport::ServerSocket {
 public:
  SimulatedServerSocket(SimulatedNetwork& network, const transport::IpAddress& address)
      : network_(network), address_(address) {}
  ~SimulatedServerSocket() override { network_.hosts_[host_at(address_)].listener = nullptr; }

  transport::IpAddress address() const override { return address_; }

  Status listen() override {
    network_.hosts_[host_at(address_)].listener = this;
    return {};
  }

  Accepted accept() override {
    while (backlog_.empty() && !is_shut_down_) changed_.wait(Time::max(), [] { return true; });
    if (is_shut_down_) return {};
    Accepted next = std::move(backlog_.front());
    backlog_.pop_front();
    return next;
  }

  void shut_down() override {
    is_shut_down_ = true;
    changed_.notify_all();
  }

  void add(Accepted accepted) {
    backlog_.push_back(std::move(accepted));
    changed_.notify_all();
  }

 private:
  SimulatedNetwork& network_;
  const transport::IpAddress address_;
  std::list<Accepted> backlog_;
  WaitQueue changed_;
  bool is_shut_down_ = false;
};

class SimulatedNetwork::Interface final : public transport::Network {
 public:
  Interface(SimulatedNetwork& network, HostId host) : network_(network), host_(host) {}

  Result<std::unique_ptr<transport::Socket>> connect(const transport::IpAddress& address) override {
    const std::shared_ptr<End> end = network_.make_end(host_);
    const HostId to = host_at(address);
    network_.scheduler_.at(std::max(network_.arrival(host_, to), network_.arrival(to, host_)),
                           [&network = network_, caller = std::weak_ptr(end), to] {
                             if (!caller.expired()) network.complete_connect(caller.lock(), to);
                           });
    return std::unique_ptr<transport::Socket>(std::make_unique<SimulatedSocket>(network_, end));
  }

  Result<std::unique_ptr<transport::ServerSocket>> bind(
      const transport::IpAddress& address, const transport::Endpoint& /*endpoint*/) override {
    return std::unique_ptr<transport::ServerSocket>(
        std::make_unique<SimulatedServerSocket>(network_, address));
  }

 private:
  SimulatedNetwork& network_;
  const HostId host_;
};

SimulatedNetwork::SimulatedNetwork(Scheduler& scheduler, std::size_t hosts)
    : scheduler_(scheduler), hosts_(hosts), links_(hosts * hosts) {
  for (HostId host = 0; host < hosts; ++host)
    hosts_[host].interface = std::make_unique<Interface>(*this, host);
}

SimulatedNetwork::~SimulatedNetwork() = default;

transport::Network& SimulatedNetwork::interface_of(HostId host) { return *hosts_[host].interface; }

void SimulatedNetwork::break_connections(HostId host, std::size_t odds) {
  for (const std::weak_ptr<End>& known : hosts_[host].ends) {
    const std::shared_ptr<End> end = known.lock();
    if (!end || !scheduler_.random.one_in(odds)) continue;
    for (const std::shared_ptr<End>& side : {end, end->peer.lock()}) {
      if (!side) continue;
      side->incoming.clear();
      side->notify(side->closes_at = scheduler_.now());
    }
  }
}

void SimulatedNetwork::close_sockets(HostId host, Time silent_until) {
  hosts_[host].listener = nullptr;
  hosts_[host].silent_until = silent_until;
  for (const std::weak_ptr<End>& known : std::exchange(hosts_[host].ends, {})) {
    const std::shared_ptr<End> end = known.lock();
    if (!end) continue;
    end->waiter = nullptr;
    end->closes_at = scheduler_.now();
    close(*end, silent_until);
  }
}

Time SimulatedNetwork::arrival(HostId from, HostId to) {
  const Link& way = link(from, to);
  const Time sent = std::max({scheduler_.now(), way.drops_until, hosts_[to].silent_until});
  return sent +
         scheduler_.random.between(10us, sent < way.is_slow_until ? way.slow_delay : max_delay);
}

std::shared_ptr<SimulatedNetwork::End> SimulatedNetwork::make_end(HostId host) {
  auto end = std::make_shared<End>();
  end->host = host;
  hosts_[host].ends.push_back(end);
  return end;
}

void SimulatedNetwork::complete_connect(const std::shared_ptr<End>& caller, HostId to) {
  const Time now = scheduler_.now();
  caller->notify(caller->connects_at = now);
  if (caller->closes_at != Time::max()) return;
  if (hosts_[to].listener == nullptr || now < link(caller->host, to).refuses_until) {
    caller->connect_error = ECONNREFUSED;
    return;
  }
  const std::shared_ptr<End> accepted = make_end(to);
  accepted->connects_at = now;
  accepted->peer = caller;
  caller->peer = accepted;
  ++connections;
  hosts_[to].listener->add(
      {std::make_unique<SimulatedSocket>(*this, accepted), address_of(caller->host)});
}

void SimulatedNetwork::close(End& end, Time no_sooner_than) {
  const std::shared_ptr<End> peer = std::exchange(end.peer, {}).lock();
  if (!peer || peer->closes_at != Time::max()) return;
  peer->closes_at = std::max(arrival(end.host, peer->host), no_sooner_than);
  if (!peer->incoming.empty())
    peer->closes_at = std::max(peer->closes_at, peer->incoming.back().arrives_at);
  peer->notify(peer->closes_at);
}

}  // namespace tiffin::simulation

// A simulated TCP network. As in TCP, bytes arrive in order or not at all: a partition delays them
// until it ends, and a reset drops them.
#pragma once

#include "protocol/transport/network.h"
#include "scheduler.h"

namespace tiffin::simulation {

using HostId = std::size_t;

std::string address_of(HostId host);

// One direction between two hosts.
struct Link {
  Time drops_until;    // Packets are lost, and sent again afterwards.
  Time refuses_until;  // A firewall rejects new connections.
  Time is_slow_until;
  Duration slow_delay{};
};

class SimulatedNetwork {
 public:
  SimulatedNetwork(Scheduler& scheduler, std::size_t hosts);
  ~SimulatedNetwork();

  transport::Network& interface_of(HostId host);
  Link& link(HostId from, HostId to) { return links_[(from * hosts_.size()) + to]; }

  // Resets each of the host's connections with a chance of one in `odds`.
  void break_connections(HostId host, std::size_t odds);
  // Closes the sockets of a host whose processes have died. Its peers learn of that no sooner than
  // `silent_until`, which is when a host that has lost power is back.
  void close_sockets(HostId host, Time silent_until);

  Duration max_delay = 200us;
  // A message is one send: a frame, or a part of a payload. Handshakes are not included.
  std::uint64_t messages = 0;
  std::uint64_t connections = 0;

 private:
  struct End;
  class SimulatedSocket;
  class SimulatedServerSocket;
  class Interface;
  struct Host {
    std::unique_ptr<Interface> interface;
    SimulatedServerSocket* listener = nullptr;
    std::vector<std::weak_ptr<End>> ends;
    Time silent_until;
  };

  // When a packet that is sent now arrives.
  Time arrival(HostId from, HostId to);
  std::shared_ptr<End> make_end(HostId host);
  void complete_connect(const std::shared_ptr<End>& caller, HostId to);
  void close(End& end, Time no_sooner_than);

  Scheduler& scheduler_;
  std::vector<Host> hosts_;
  std::vector<Link> links_;
};

}  // namespace tiffin::simulation

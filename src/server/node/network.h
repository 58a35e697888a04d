// A node's place on the network: its address, who may call, and the roster that it joins.
#pragma once

#include <memory>

#include "protocol/transport/acceptor.h"
#include "protocol/transport/ucx_monitor.h"
#include "server/membership/roster.h"

namespace tiffin::node {

// What a node says of itself.
struct Identity {
  std::string address;  // HOST:PORT. Empty if it does not listen on the network.
  std::string host;
  std::string secret;
  // Its local clients follow these when they dial other nodes. See net::Terms.
  bool tls = false;
  bool plaintext = false;
  std::shared_ptr<net::UcxMonitor> ucx;  // Never null.
};

struct Network {
  // Checks all that can be checked, and takes the port. A start that fails later has opened the
  // disks, which a cluster cannot tell from a run without it.
  static Result<Network> prepare(const NetworkOptions& options, std::span<std::byte> arena);

  Identity identity;
  net::Terms terms;
  std::unique_ptr<net::Acceptor> acceptor;  // Null if it does not listen.
  std::unique_ptr<roster::Roster> roster;   // Null if it stands alone.
};

}  // namespace tiffin::node

// Sets up a node's networking: its address, its authentication and its membership store.
#pragma once

#include <memory>

#include "protocol/transport/acceptor.h"
#include "protocol/transport/endpoint.h"
#include "protocol/transport/ucx_monitor.h"
#include "server/membership/membership_store.h"
#include "server/node/credentials.h"

namespace tiffin::node {

// What a node reports about itself to clients and to other nodes.
struct Identity {
  std::string address;  // HOST:PORT. Empty if the node does not listen on the network.
  std::string host;
  bool has_tenants = false;
  // Local clients use these settings to connect to other nodes. See ConnectionOptions.
  bool tls = false;
  bool plaintext = false;
  std::shared_ptr<transport::UcxMonitor> ucx;  // Never null.
};

struct Network {
  // Validates the options and binds the port. This comes before the disks are opened, because a
  // cluster cannot distinguish a start that fails after that from a standalone run.
  static Result<Network> prepare(const NetworkOptions& options, std::span<std::byte> arena);

  // Returns the credentials for new options, which cannot turn authentication or tenants on or off.
  Result<Credentials> renewed_credentials(const NetworkOptions& options) const;

  Identity identity;
  Credentials credentials;  // Those that the node has started with.
  transport::Endpoint endpoint;
  bool is_loopback = false;
  transport::ConnectionOptions connection_options;
  std::unique_ptr<transport::Acceptor> acceptor;  // Null if the node does not listen.
  std::shared_ptr<membership::MembershipStore> membership_store;  // Null on a standalone node.
};

}  // namespace tiffin::node

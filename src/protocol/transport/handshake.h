// The handshake of a TCP connection. Both ends check the protocol version, prove that they have the
// secret without revealing it, and agree on TLS. docs/operations/security.md has the rules.
#pragma once

#include <memory>
#include <string>

#include "protocol/transport/connection.h"
#include "protocol/transport/ucx.h"
#include "protocol/transport/ucx_monitor.h"

namespace tiffin::transport {

// A connection with a secret is encrypted, unless it runs directly over loopback or both ends set
// `plaintext`.
struct ConnectionOptions {
  // What a caller presents. If empty, it uses the user's default token on loopback.
  std::string secret;
  bool tls = false;  // Encrypts on loopback too.
  bool plaintext = false;
  bool insecure = false;  // A caller with no secret accepts a node that has none.
  // If set, a node offers UCX on its unencrypted connections, and a caller accepts such an offer.
  UcxSource ucx = nullptr;
  std::shared_ptr<UcxMonitor> ucx_monitor = nullptr;  // Only a node with `ucx` has one.
};

// The socket must be connected. Returns whether the node offers UCX.
Result<bool> client_handshake(Connection& connection, const ConnectionOptions& options,
                              bool for_session);

// Returns whether the caller asks for a session. A rejected caller is sent the reason. With an
// empty keyring, any caller is accepted.
Result<bool> server_handshake(Connection& connection, const ConnectionOptions& options,
                              const Keyring& keyring);

}  // namespace tiffin::transport

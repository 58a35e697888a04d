// Opens a link: both ends prove that they know the secret without showing it, and agree on a
// version and on TLS. docs/security.md has the rules.
#pragma once

#include <memory>
#include <string>

#include "protocol/transport/link.h"
#include "protocol/transport/ucx.h"
#include "protocol/transport/ucx_monitor.h"

namespace tiffin::net {

// What one end asks of its links. A link with a secret is encrypted, unless it runs straight over
// loopback or both ends have `plaintext`.
struct Terms {
  // Empty: a node lets everyone in, and a caller uses the user's default token on loopback.
  std::string secret;
  bool tls = false;  // Encrypts on loopback too.
  bool plaintext = false;
  bool insecure = false;  // A caller with no secret accepts a node that has none.
  // A node offers UCX on its unencrypted links if this is given, and a caller takes the offer.
  UcxSource ucx = nullptr;
  std::shared_ptr<UcxMonitor> ucx_monitor = nullptr;  // Only a node with `ucx` has one.
};

// The link must be connected. Returns whether the node offers UCX on it.
Result<bool> greet(Link& link, const Terms& terms, bool for_session);

// Returns whether the other end wants a session. It is told why, if it is refused.
Result<bool> admit(Link& link, const Terms& terms);

}  // namespace tiffin::net

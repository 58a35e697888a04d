// Opens a link: both ends prove that they know the secret without showing it, and agree on a
// version, on TLS and on a carrier.
#pragma once

#include <memory>
#include <string>

#include "net/link.h"
#include "net/ucx.h"

namespace tiffin::net {

struct Terms {
  std::string secret;  // Empty: none.
  bool tls = false;    // A node's choice; whoever dials follows it.
  // A node offers UCX if this is given; whoever dials takes the offer if this gives a context.
  UcxSource ucx = nullptr;
};

// The link must be connected.
Status greet(Link& link, const Terms& terms, bool for_session);

// Returns whether the other end wants a session. It is told why, if it is refused.
Result<bool> admit(Link& link, const Terms& terms);

// A node's answer to UseUcx.
Status switch_to_ucx(Link& link, const Terms& terms, const UseUcx& theirs);

}  // namespace tiffin::net

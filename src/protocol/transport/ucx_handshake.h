// Switches a connection's payloads from TCP to UCX, if a test message arrives in each direction.
//
// After an error, either the connection is broken, or both ends have stayed on TCP.
#pragma once

#include "protocol/transport/link.h"
#include "protocol/transport/ucx.h"

namespace tiffin::net {

// The caller's side, once the node has offered UCX.
Status request_ucx(Link& link, const UcxSource& source);

// The node's side, when a connection begins with a UseUcx or a UcxTestResult.
Status answer_about_ucx(Link& link, const UcxSource& source, const Letter& letter);

}  // namespace tiffin::net

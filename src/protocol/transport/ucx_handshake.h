// Switches a connection's payloads from TCP to UCX, if a test message arrives in each direction.
//
// After an error, either the connection is broken, or both ends have stayed on TCP.
#pragma once

#include "protocol/transport/connection.h"
#include "protocol/transport/ucx.h"

namespace tiffin::transport {

// The caller's side, once the node has offered UCX.
Status request_ucx(Connection& connection, const UcxSource& source);

// The node's side, when a connection begins with a UseUcx or a UcxTestResult.
Status accept_ucx(Connection& connection, const UcxSource& source, const Message& message);

}  // namespace tiffin::transport

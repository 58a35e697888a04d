// Receives the values that a client on the network writes, directly into the arena.
#pragma once

#include "protocol/transport/link.h"
#include "server/node/writes.h"

namespace tiffin::node {

// Runs on the connection's thread. An error breaks the connection, because the payload is already
// in transit.
Status serve_fill(LockedStore& desk, const Writes& writes, net::Link& link, const net::Fill& fill);

}  // namespace tiffin::node

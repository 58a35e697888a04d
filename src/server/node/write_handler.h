// Receives the values that a client on the network writes, directly into the arena.
#pragma once

#include "protocol/transport/connection.h"
#include "server/node/pending_writes.h"

namespace tiffin::node {

// Runs on the connection's thread. An error breaks the connection, because the payload is already
// in transit.
Status serve_write(LockedStore& locked_store, const PendingWrites& writes,
                   transport::Connection& connection, const transport::Write& write);

}  // namespace tiffin::node

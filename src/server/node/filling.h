// Takes the values of a client that shares no memory with the node, straight into the arena.
#pragma once

#include "protocol/transport/link.h"
#include "server/node/writes.h"

namespace tiffin::node {

// On a link's thread. A refusal breaks the link, since the payload is on its way.
Status serve_fill(LockedStore& desk, const Writes& writes, net::Link& link, const net::Fill& fill);

}  // namespace tiffin::node

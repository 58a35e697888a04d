// Serves reads that arrive over the network, sending the values straight from the arena.
#pragma once

#include "protocol/transport/link.h"
#include "server/locked_store.h"

namespace tiffin::cluster {

// Looks up all keys at one instant, and keeps a reference to each value until it has been sent.
Status serve_read(LockedStore& desk, const net::Payload::Backing& arena, net::Link& link,
                  const net::Read& read);

}  // namespace tiffin::cluster

// Sends values to whoever reads them over the network, straight from the arena.
#pragma once

#include "protocol/transport/link.h"
#include "server/locked_store.h"

namespace tiffin::cluster {

// Looks all keys up at one moment, and holds each value until it has been sent.
Status serve_read(LockedStore& desk, const net::Payload::Backing& arena, net::Link& link,
                  const net::Read& read);

}  // namespace tiffin::cluster

// Serves reads that arrive over the network, sending the values straight from the arena.
#pragma once

#include "protocol/transport/connection.h"
#include "server/locked_store.h"

namespace tiffin::cluster {

// Looks up all keys at one instant, and keeps a reference to each value until it has been sent.
Status serve_read(LockedStore& locked_store, const transport::Payload::BackingFile& arena,
                  transport::Connection& connection, const transport::Read& read);

}  // namespace tiffin::cluster

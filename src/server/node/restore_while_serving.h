// Restores a standalone node's drives beside its running event loop.
#pragma once

#include "server/node/server.h"
#include "tiffin/node.h"

namespace tiffin::node {

// Blocks until the disk tier has started. If that takes long, it opens the server meanwhile, which
// then serves KV blocks and postpones all else. Returns whether it has opened the server.
Result<bool> restore_while_serving(LockedStore& locked_store, Server& server,
                                   const NodeOptions& options);

}  // namespace tiffin::node

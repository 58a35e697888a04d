// Restores a node's drives beside its running event loop.
#pragma once

#include "server/node/server.h"
#include "tiffin/node.h"

namespace tiffin::node {

// Blocks until the disk tier has started, or for a `cluster_member` until it is prepared. If that
// takes long, it opens the server meanwhile, which then serves KV blocks and postpones all else.
// Returns whether it has opened the server.
Result<bool> restore_while_serving(LockedStore& locked_store, Server& server,
                                   cluster::ClusterMember* cluster_member,
                                   const NodeOptions& options);

}  // namespace tiffin::node

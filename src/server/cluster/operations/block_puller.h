// Copies blocks from other nodes into this node's memory, for the local clients that load them.
//
// Concurrent requests for a block share one transfer, because its key is locked during the copy.
// The copy is an ordinary replica without a pin. It is claimed in the directory before its bytes
// are read, so a concurrent removal finds it. Its memory is reserved before that too, so a
// concurrent invalidation either discards it or makes the source refuse the read.
#pragma once

#include "protocol/wire/block_messages.h"
#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

// Returns the number of blocks that this call has stored. Those that do not fit, or that no other
// node can provide, are left out.
Result<std::uint64_t> pull_blocks(const ClusterContext& context, const wire::PullBlocks& request,
                                  const Time& deadline);

}  // namespace tiffin::cluster

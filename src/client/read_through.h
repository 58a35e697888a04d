// Reads remote blocks through the memory of the local node. The node copies each block only once,
// however many clients ask for it, so its bytes cross the network once for each host.
#pragma once

#include "client/direct_fetch.h"

namespace tiffin::client {

struct BlockToPull {
  std::size_t key_index;    // Its entry in the lookup is remote, and has a replica.
  std::string_view parent;  // The key of the preceding block, if it has one.
};

// Calls `use` with groups of blocks as they arrive in the node's memory, in order. It leaves out
// the blocks for which the node has no space or no source, and all the rest if the node fails or
// is slow. The caller then still has time to read those directly. Requires a local node.
Status read_through_node(Call& call, Lookup& lookup, std::span<const BlockToPull> blocks,
                         const std::function<Status(std::span<const StagedValue>)>& use);

}  // namespace tiffin::client

// Finds and leases the blocks of a whole prompt in a cluster, with one request each.
#pragma once

#include <array>
#include <chrono>

#include "client/call.h"
#include "protocol/wire/block_messages.h"

namespace tiffin::client {

using BlockKey = std::array<char, wire::kBlockKeyBytes>;

struct BlockReplicas {
  std::vector<std::string> nodes;  // HOST:PORT, as this client reaches them.
  // One for each key. In a result, `node` and `lookup_result` have been checked.
  std::vector<wire::BlockLocation> items;
};

struct FindOptions {
  bool verify = false;   // Confirm each location with its replica, which takes another round.
  bool is_read = false;  // See wire::FindBlocks.
};

// Whether other nodes may have blocks. The functions below require it.
bool has_other_nodes(const Session& session);

Result<BlockReplicas> find_blocks(const Call& call, std::span<const BlockKey> keys,
                                  FindOptions options);

// `replicas` has a hint or a miss for each key. It is replaced with the replicas that were leased.
Result<Lease> lease_blocks(const Call& call, std::span<const BlockKey> keys,
                           std::chrono::milliseconds ttl, BlockReplicas& replicas);

}  // namespace tiffin::client

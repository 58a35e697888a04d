// Finds KV blocks in the node's object store, and has the node load them into its memory, where the
// usual reads then find them. The tier must never fail a call, so the node's errors are misses.
#pragma once

#include "client/block_lookups.h"

namespace tiffin::client {

// Returns each block's size, or 0 for a miss. The node answers without asking the bucket.
Result<std::vector<std::uint32_t>> find_in_object_store(const Call& call,
                                                        std::span<const BlockKey> keys);

// Starts loading the blocks. Returns false if the node declines, as it does if it estimates that
// they would take longer than `max_time`.
Result<bool> start_object_store_load(const Call& call, std::span<const BlockKey> keys,
                                     std::chrono::duration<double> max_time);

// Loads the blocks, which have this many bytes, and waits until each has arrived or failed. It
// gives up before the call's deadline, and then returns false.
Result<bool> await_object_store_load(Call& call, std::span<const BlockKey> keys,
                                     std::uint64_t bytes);

}  // namespace tiffin::client

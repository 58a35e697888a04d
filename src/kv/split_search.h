// Finds out how the engine that saved a canonical block split its layers into pipeline stages.
#pragma once

#include "client/call.h"
#include "kv/stored_objects.h"

namespace tiffin::kv {

enum class SearchScope : std::uint8_t { kSharedIndex, kWholeStore, kWithObjectStore };

// Returns a split with the fewest ranges whose objects are all stored for this block and shard, or
// an empty one. It takes one lookup for each range, and one in all if the block is absent. Nothing
// records which splits are in use, so it works on whatever is left after a restart or eviction.
Result<LayerSplit> find_split(const client::Call& call, const Layout& layout, std::uint32_t group,
                              std::uint32_t shard, const Digest& block_hash, SearchScope scope);

}  // namespace tiffin::kv

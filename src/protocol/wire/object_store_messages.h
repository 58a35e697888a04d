// The requests with which a client finds KV blocks in its node's object store, and has them loaded.
#pragma once

#include "protocol/wire/block_messages.h"

namespace tiffin::wire {

struct BlockSizes {
  static constexpr Type kType = Type::kBlockSizes;
  std::string packed;  // A std::uint32_t for each key, which is 0 for a miss.
  TIFFIN_FIELDS(self.packed)
};

// The node answers from its index of the bucket, and sends no request to the bucket.
struct FindInObjectStore {
  static constexpr Type kType = Type::kFindInObjectStore;
  using Reply = BlockSizes;
  BlockKeys blocks;
  TIFFIN_FIELDS(self.blocks)
};

// Asks the node to load those of the blocks that it lacks into its memory. The reply is 0 if it
// declines: the bucket is failing, or the blocks would take too long or too much memory.
struct LoadFromObjectStore {
  static constexpr Type kType = Type::kLoadFromObjectStore;
  using Reply = NumberReply;
  BlockKeys blocks;
  std::uint32_t max_ms = UINT32_MAX;  // The longest estimated time that is acceptable.
  bool wait = false;                  // Reply only when every read has succeeded or failed.
  TIFFIN_FIELDS(self.blocks, self.max_ms, self.wait)
};

}  // namespace tiffin::wire

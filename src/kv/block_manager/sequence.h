// The block manager's state for one sequence.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kv/block_manager/offloader.h"

namespace tiffin::block_manager {

// A sequence's pages in one pool. The sequence references every block from `first` on.
struct BlockTable {
  std::vector<PageId> pages;
  std::uint64_t first = 0;
};

// A pending load from the store.
struct Load {
  kv::JobId job;
  std::vector<PlacedBlock> blocks;
  std::uint64_t max_step_tokens;
};

struct Sequence {
  kv::PrefixHashes hashes;
  std::vector<Token> tokens;
  std::vector<kv::Retention> retention;
  std::vector<BlockTable> tables;
  std::uint64_t computed = 0;  // The number of tokens whose KV is in the pages.
  std::uint64_t step_stop = 0;
  std::uint64_t reused = 0;
  std::uint64_t loaded = 0;
  std::optional<Load> load = std::nullopt;
};

}  // namespace tiffin::block_manager

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kv/block_manager/backing.h"

namespace tiffin::paging {

// A sequence's pages in one pool. It holds those of the blocks from `first` on, with no gap.
struct Lane {
  std::vector<PageId> table;
  std::uint64_t first = 0;
};

struct Load {
  kv::JobId job;
  std::vector<Placed> blocks;
  std::uint64_t max_step_tokens;
};

struct Sequence {
  kv::Chains chains;
  std::vector<Token> tokens;
  std::vector<kv::Retention> retention;
  std::vector<Lane> lanes;
  std::uint64_t computed = 0;  // The KV of these tokens is in the pages.
  std::uint64_t step_stop = 0;
  std::uint64_t reused = 0;
  std::uint64_t loaded = 0;
  std::optional<Load> load = std::nullopt;
};

}  // namespace tiffin::paging

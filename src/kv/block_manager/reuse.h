// Finds what a prompt can reuse from the pools and how many more pages it needs, changing nothing.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "kv/block_manager/sequence.h"

namespace tiffin::block_manager {

struct Reuse {
  std::uint64_t tokens = 0;
  // One table per pool. A kNoPage from `first` on marks a block that must be loaded. The last page
  // may match only the start of its block.
  std::vector<BlockTable> tables;
};

// Follows a prompt through the first full-attention pool for as long as the pool has its blocks,
// and supplies their hashes so that they need not be recomputed.
class PrefixCursor final : public kv::BlockHashCache {
 public:
  PrefixCursor(const kv::Pools& sizes, const std::deque<PagePool>& pools);

  const Digest* find(std::uint64_t block, const Digest& parent,
                     std::span<const Token> tokens) override;

  std::size_t pool() const { return pool_; }
  // Returns the page of each block visited so far, or kNoPage if the cursor did not find it.
  std::span<const PageId> pages() const { return pages_; }

 private:
  std::size_t pool_ = 0;
  const BlockIndex* index_ = nullptr;  // Null once the prompt has left the cached prefix.
  std::uint64_t block_tokens_ = 0;
  std::vector<PageId> pages_;
};

// Finds a prompt's blocks in the pools. Each block is looked up at most once.
class ReuseFinder {
 public:
  ReuseFinder(const kv::Pools& sizes, const std::deque<PagePool>& pools,
              const kv::PrefixHashes& hashes, const PrefixCursor* cursor = nullptr);

  bool has(std::size_t group, std::uint64_t block) {
    return page_of(sizes_.pool_of(group), block) != kNoPage;
  }
  // Returns the longest reusable prefix of full blocks, up to `stop` tokens.
  std::uint64_t longest_hit(std::uint64_t stop);
  // Returns the pages that a sequence needs to resume after `tokens`, which must be aligned.
  Reuse reuse_at(std::uint64_t tokens);
  // Extends `reuse` into the next block of `prompt`, by as many tokens as every pool has cached.
  void extend(Reuse& reuse, std::span<const Token> prompt, bool can_copy) const;

 private:
  static constexpr PageId kUnknown = kNoPage - 1;

  PageId page_of(std::size_t pool, std::uint64_t block) {
    PageId& page = pages_[pool][block];
    if (page == kUnknown) page = pools_[pool].index().find(block_hashes_[pool][block]);
    return page;
  }

  const kv::Pools& sizes_;
  const std::deque<PagePool>& pools_;
  const kv::PrefixHashes& hashes_;
  std::vector<std::span<const Digest>> block_hashes_;
  std::vector<std::vector<PageId>> pages_;
};

// Returns, for each pool, the peak number of free pages that a sequence takes as it grows from
// `reuse` through its prompt to `final_length` tokens.
std::vector<std::uint64_t> demand_of(const kv::Pools& sizes, const std::deque<PagePool>& pools,
                                     const Reuse& reuse, std::uint64_t prompt_tokens,
                                     std::uint64_t final_length);

inline const kv::Group& group_of(const kv::Pools& sizes, std::size_t pool) {
  return sizes.layout().groups()[sizes.pools()[pool].groups[0]];
}

// Returns the part of `tokens` that lies in `block` and before the start of any media item there.
std::span<const Token> tokens_before_media(const kv::PrefixHashes& hashes,
                                           std::span<const Token> tokens, std::uint64_t block,
                                           std::uint64_t block_tokens);

}  // namespace tiffin::block_manager

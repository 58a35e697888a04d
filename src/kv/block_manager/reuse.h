// What a prompt can reuse from the pools, and what it then needs. Nothing here changes them.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "kv/block_manager/sequence.h"

namespace tiffin::paging {

struct Reuse {
  std::uint64_t tokens = 0;
  // In a lane, kNoPage after `first` stands for a block that must be loaded. The last page may hold
  // only the start of what is wanted.
  std::vector<Lane> lanes;
};

// Follows a prompt through the first pool of full attention, for as long as that has its blocks.
class Trail final : public kv::KnownLinks {
 public:
  Trail(const kv::Pools& shape, const std::deque<PagePool>& pools);

  const Digest* find(std::uint64_t block, const Digest& parent,
                     std::span<const Token> tokens) override;

  std::size_t pool() const { return pool_; }
  // For each of the first blocks, its page, or kNoPage if it was not on the trail.
  std::span<const PageId> pages() const { return pages_; }

 private:
  std::size_t pool_ = 0;
  const BlockIndex* index_ = nullptr;  // Null once the trail has ended.
  std::uint64_t block_tokens_ = 0;
  std::vector<PageId> pages_;
};

// Looks each block up at most once.
class ReuseFinder {
 public:
  ReuseFinder(const kv::Pools& shape, const std::deque<PagePool>& pools, const kv::Chains& chains,
              const Trail* trail = nullptr);

  bool has(std::size_t group, std::uint64_t block) {
    return page_of(shape_.pool_of(group), block) != kNoPage;
  }
  // The longest prefix of whole blocks within `stop` tokens.
  std::uint64_t longest_hit(std::uint64_t stop);
  // The pages that a sequence needs to go on after `tokens`, which is aligned.
  Reuse at(std::uint64_t tokens);
  // Goes on into the next block of `prompt`, as far as every pool has the start of that.
  void extend(Reuse& reuse, std::span<const Token> prompt, bool can_copy) const;

 private:
  static constexpr PageId kUnknown = kNoPage - 1;

  PageId page_of(std::size_t pool, std::uint64_t block) {
    PageId& page = pages_[pool][block];
    if (page == kUnknown) page = pools_[pool].index().find(links_[pool][block]);
    return page;
  }

  const kv::Pools& shape_;
  const std::deque<PagePool>& pools_;
  const kv::Chains& chains_;
  std::vector<std::span<const Digest>> links_;
  std::vector<std::vector<PageId>> pages_;
};

// For each pool, the most free pages that a sequence takes at once as it grows from `reuse` through
// its prompt to `last_tokens`.
std::vector<std::uint64_t> demand_of(const kv::Pools& shape, const std::deque<PagePool>& pools,
                                     const Reuse& reuse, std::uint64_t prompt_tokens,
                                     std::uint64_t last_tokens);

inline const kv::Group& group_of(const kv::Pools& shape, std::size_t pool) {
  return shape.layout().groups()[shape.pools()[pool].groups[0]];
}

// Those tokens of a block, within `tokens`, that come before any media item starts.
std::span<const Token> plain_tokens(const kv::Chains& chains, std::span<const Token> tokens,
                                    std::uint64_t block, std::uint64_t block_tokens);

}  // namespace tiffin::paging

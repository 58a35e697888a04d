#include "kv/block_manager/reuse.h"

#include <algorithm>

#include "kv/hit.h"
#include "util/sizes.h"

namespace tiffin::paging {
namespace {

using kv::Attention;

// The pages that one pool must give a sequence. Blocks that others hold too cost it nothing.
class Demand {
 public:
  Demand(const kv::Group& group, const PagePool& pool, const Lane& lane, std::uint64_t reused)
      : group_(group), first_(lane.first) {
    const std::uint64_t whole = reused / group.block_tokens;
    shared_from_.resize(whole - first_ + 1);
    for (std::uint64_t block = whole; block-- > first_;) {
      const PageId page = lane.table[block];
      const bool shared = page != kNoPage && pool.holders(page) > 0;
      shared_from_[block - first_] = shared_from_[block - first_ + 1] + (shared ? 1 : 0);
    }
  }

  // The peak over the steps that start at `start` to `stop` and write `reach` slots each. A longer
  // step needs all that its first and last tokens do, so no way through those tokens needs less.
  std::uint64_t peak(std::uint64_t start, std::uint64_t stop, std::uint64_t reach) const {
    if (start >= stop) return 0;
    if (group_.attention == Attention::kFull) return at(stop - 1, reach);
    std::uint64_t most = 0;
    // It rises only where a step first reaches into another block.
    for (std::uint64_t token = start; token < stop;
         token = round_up(token + reach, group_.block_tokens) + 1 - reach) {
      most = std::max(most, at(token, reach));
    }
    return most;
  }

 private:
  std::uint64_t at(std::uint64_t token, std::uint64_t reach) const {
    const std::uint64_t first = kv::first_needed_block(group_, token);
    return divide_up(token + reach, group_.block_tokens) - first -
           shared_from_[std::min(first - first_, shared_from_.size() - 1)];
  }

  const kv::Group& group_;
  std::uint64_t first_;
  std::vector<std::uint32_t> shared_from_;  // How many are shared from each block on.
};

}  // namespace

Trail::Trail(const kv::Pools& shape, const std::deque<PagePool>& pools) {
  const auto full = std::ranges::find(shape.pools(), Attention::kFull, &kv::Pool::attention);
  if (full == shape.pools().end()) return;
  pool_ = static_cast<std::size_t>(full - shape.pools().begin());
  index_ = &pools[pool_].index();
  block_tokens_ = full->block_tokens;
}

const Digest* Trail::find(std::uint64_t block, const Digest& parent,
                          std::span<const Token> tokens) {
  if (index_ == nullptr || block == 0 || tokens.size() != block_tokens_) return nullptr;
  pages_.resize(block, kNoPage);
  // Where prompts branch, the block before had to be hashed.
  if (pages_.back() == kNoPage) pages_.back() = index_->find(parent);
  if (pages_.back() == kNoPage) {
    index_ = nullptr;
    return nullptr;
  }
  const PageId page = pages_.emplace_back(index_->successor(pages_.back(), parent, tokens));
  return page != kNoPage ? &(*index_)[page].value().link.value() : nullptr;
}

ReuseFinder::ReuseFinder(const kv::Pools& shape, const std::deque<PagePool>& pools,
                         const kv::Chains& chains, const Trail* trail)
    : shape_(shape), pools_(pools), chains_(chains) {
  for (const kv::Pool& pool : shape.pools()) {
    links_.push_back(chains.links(pool.groups[0]));
    pages_.emplace_back(links_.back().size(), kUnknown);
  }
  if (trail != nullptr) {
    std::ranges::replace_copy(trail->pages(), pages_[trail->pool()].begin(), kNoPage, kUnknown);
  }
}

std::uint64_t ReuseFinder::longest_hit(std::uint64_t stop) {
  return kv::longest_hit(shape_.layout(), {0, stop},
                         [&](std::size_t group, std::uint64_t block) { return has(group, block); });
}

Reuse ReuseFinder::at(std::uint64_t tokens) {
  Reuse reuse{tokens, {}};
  for (std::size_t pool = 0; pool < pages_.size(); ++pool) {
    const kv::Blocks needed = kv::needed_blocks(group_of(shape_, pool), {0, tokens});
    Lane lane{std::vector<PageId>(needed.end, kNoPage), needed.first};
    for (std::uint64_t block = needed.first; block < needed.end; ++block) {
      lane.table[block] = page_of(pool, block);
    }
    reuse.lanes.push_back(std::move(lane));
  }
  return reuse;
}

void ReuseFinder::extend(Reuse& reuse, std::span<const Token> prompt, bool can_copy) const {
  std::uint64_t further = UINT64_MAX;
  std::vector<PageId> pages;
  for (std::size_t pool = 0; pool < pages_.size(); ++pool) {
    const std::uint64_t block_tokens = shape_.pools()[pool].block_tokens;
    const std::uint64_t block = reuse.tokens / block_tokens;
    // Short of a whole block, so that the page is always one that the first step writes.
    const std::span<const Token> wanted = plain_tokens(
        chains_, prompt.first(std::min(prompt.size(), reuse.tokens + block_tokens - 1)), block,
        block_tokens);
    const BlockIndex& index = pools_[pool].index();
    const BlockIndex::Partial found =
        index.find_partial(chains_.link_before(shape_.pools()[pool].groups[0], block), wanted);
    if (found.tokens == 0) return;
    const bool must_copy = pools_[pool].holders(found.page) > 0 || index[found.page].value().link;
    if (must_copy && !can_copy) return;
    further = std::min(further, found.tokens);
    pages.push_back(found.page);
  }
  reuse.tokens += further;
  for (std::size_t pool = 0; pool < pages.size(); ++pool) {
    Lane& lane = reuse.lanes[pool];
    lane.table.push_back(pages[pool]);
    const std::uint64_t first = kv::first_needed_block(group_of(shape_, pool), reuse.tokens);
    while (lane.first < first) lane.table[lane.first++] = kNoPage;
  }
}

std::vector<std::uint64_t> demand_of(const kv::Pools& shape, const std::deque<PagePool>& pools,
                                     const Reuse& reuse, std::uint64_t prompt_tokens,
                                     std::uint64_t last_tokens) {
  std::vector<std::uint64_t> pages(pools.size(), 1);
  const std::uint64_t reach = 1 + shape.extra_tokens();
  for (std::size_t pool = 0; pool < pools.size(); ++pool) {
    const kv::Group& group = group_of(shape, pool);
    if (group.attention == Attention::kRecurrent) continue;
    const Demand demand(group, pools[pool], reuse.lanes[pool], reuse.tokens);
    pages[pool] = std::max(demand.peak(reuse.tokens, prompt_tokens, reach),
                           demand.peak(prompt_tokens, last_tokens, reach + shape.draft_tokens()));
  }
  return pages;
}

std::span<const Token> plain_tokens(const kv::Chains& chains, std::span<const Token> tokens,
                                    std::uint64_t block, std::uint64_t block_tokens) {
  const std::uint64_t start = block * block_tokens;
  const std::uint64_t stop =
      std::min({start + block_tokens, tokens.size(), chains.next_media(start)});
  return tokens.subspan(start, stop - start);
}

}  // namespace tiffin::paging

#include "kv/block_manager/reuse.h"

#include <algorithm>

#include "kv/hit.h"
#include "util/sizes.h"

namespace tiffin::block_manager {
namespace {

using kv::Attention;

// Computes the free pages that a sequence takes from one pool. Reused blocks that other sequences
// already reference take none.
class Demand {
 public:
  Demand(const kv::Group& group, const PagePool& pool, const BlockTable& table,
         std::uint64_t reused)
      : group_(group), first_(table.first) {
    const std::uint64_t whole = reused / group.block_tokens;
    shared_from_.resize(whole - first_ + 1);
    for (std::uint64_t block = whole; block-- > first_;) {
      const PageId page = table.pages[block];
      const bool shared = page != kNoPage && pool.ref_count(page) > 0;
      shared_from_[block - first_] = shared_from_[block - first_ + 1] + (shared ? 1 : 0);
    }
  }

  // Returns the peak over one-token steps that start in [start, stop) and write `step_slots` slots
  // each. A longer step needs every page that its first and last tokens need, so this is the
  // minimum for any way of splitting the tokens into steps.
  std::uint64_t peak(std::uint64_t start, std::uint64_t stop, std::uint64_t step_slots) const {
    if (start >= stop) return 0;
    if (group_.attention == Attention::kFull) return pages_at(stop - 1, step_slots);
    std::uint64_t peak_pages = 0;
    // Demand rises only at a step that is the first to write into a new block.
    for (std::uint64_t token = start; token < stop;
         token = round_up(token + step_slots, group_.block_tokens) + 1 - step_slots) {
      peak_pages = std::max(peak_pages, pages_at(token, step_slots));
    }
    return peak_pages;
  }

 private:
  std::uint64_t pages_at(std::uint64_t token, std::uint64_t step_slots) const {
    const std::uint64_t first = kv::first_needed_block(group_, token);
    return divide_up(token + step_slots, group_.block_tokens) - first -
           shared_from_[std::min(first - first_, shared_from_.size() - 1)];
  }

  const kv::Group& group_;
  std::uint64_t first_;
  std::vector<std::uint32_t> shared_from_;  // The number of shared blocks from each block on.
};

}  // namespace

PrefixCursor::PrefixCursor(const kv::Pools& sizes, const std::deque<PagePool>& pools) {
  const auto full = std::ranges::find(sizes.pools(), Attention::kFull, &kv::Pool::attention);
  if (full == sizes.pools().end()) return;
  pool_ = static_cast<std::size_t>(full - sizes.pools().begin());
  index_ = &pools[pool_].index();
  block_tokens_ = full->block_tokens;
}

const Digest* PrefixCursor::find(std::uint64_t block, const Digest& parent,
                                 std::span<const Token> tokens) {
  if (index_ == nullptr || block == 0 || tokens.size() != block_tokens_) return nullptr;
  pages_.resize(block, kNoPage);
  // After a branch between prompts, the previous block was hashed, so look it up by its hash.
  if (pages_.back() == kNoPage) pages_.back() = index_->find(parent);
  if (pages_.back() == kNoPage) {
    index_ = nullptr;
    return nullptr;
  }
  const PageId page = pages_.emplace_back(index_->successor(pages_.back(), parent, tokens));
  return page != kNoPage ? &(*index_)[page].value().block_hash.value() : nullptr;
}

ReuseFinder::ReuseFinder(const kv::Pools& sizes, const std::deque<PagePool>& pools,
                         const kv::PrefixHashes& hashes, const PrefixCursor* cursor)
    : sizes_(sizes), pools_(pools), hashes_(hashes) {
  for (const kv::Pool& pool : sizes.pools()) {
    block_hashes_.push_back(hashes.block_hashes(pool.groups[0]));
    pages_.emplace_back(block_hashes_.back().size(), kUnknown);
  }
  if (cursor != nullptr) {
    std::ranges::replace_copy(cursor->pages(), pages_[cursor->pool()].begin(), kNoPage, kUnknown);
  }
}

std::uint64_t ReuseFinder::longest_hit(std::uint64_t stop) {
  return kv::longest_hit(sizes_.layout(), {0, stop},
                         [&](std::size_t group, std::uint64_t block) { return has(group, block); });
}

Reuse ReuseFinder::reuse_at(std::uint64_t tokens) {
  Reuse reuse{tokens, {}};
  for (std::size_t pool = 0; pool < pages_.size(); ++pool) {
    const kv::BlockRange needed = kv::needed_blocks(group_of(sizes_, pool), {0, tokens});
    BlockTable table{std::vector<PageId>(needed.end, kNoPage), needed.first};
    for (std::uint64_t block = needed.first; block < needed.end; ++block) {
      table.pages[block] = page_of(pool, block);
    }
    reuse.tables.push_back(std::move(table));
  }
  return reuse;
}

void ReuseFinder::extend(Reuse& reuse, std::span<const Token> prompt, bool can_copy) const {
  std::uint64_t extra_tokens = UINT64_MAX;
  std::vector<PageId> pages;
  for (std::size_t pool = 0; pool < pages_.size(); ++pool) {
    const std::uint64_t block_tokens = sizes_.pools()[pool].block_tokens;
    const std::uint64_t block = reuse.tokens / block_tokens;
    // Match less than a full block, so that the first step always writes to this page.
    const std::span<const Token> wanted = tokens_before_media(
        hashes_, prompt.first(std::min(prompt.size(), reuse.tokens + block_tokens - 1)), block,
        block_tokens);
    const BlockIndex& index = pools_[pool].index();
    const BlockIndex::PartialMatch found =
        index.find_partial(hashes_.parent_hash(sizes_.pools()[pool].groups[0], block), wanted);
    if (found.tokens == 0) return;
    const bool must_copy =
        pools_[pool].ref_count(found.page) > 0 || index[found.page].value().block_hash;
    if (must_copy && !can_copy) return;
    extra_tokens = std::min(extra_tokens, found.tokens);
    pages.push_back(found.page);
  }
  reuse.tokens += extra_tokens;
  for (std::size_t pool = 0; pool < pages.size(); ++pool) {
    BlockTable& table = reuse.tables[pool];
    table.pages.push_back(pages[pool]);
    const std::uint64_t first = kv::first_needed_block(group_of(sizes_, pool), reuse.tokens);
    while (table.first < first) table.pages[table.first++] = kNoPage;
  }
}

std::vector<std::uint64_t> demand_of(const kv::Pools& sizes, const std::deque<PagePool>& pools,
                                     const Reuse& reuse, std::uint64_t prompt_tokens,
                                     std::uint64_t final_length) {
  std::vector<std::uint64_t> pages(pools.size(), 1);
  const std::uint64_t step_slots = 1 + sizes.extra_tokens();
  for (std::size_t pool = 0; pool < pools.size(); ++pool) {
    const kv::Group& group = group_of(sizes, pool);
    if (group.attention == Attention::kRecurrent) continue;
    const Demand demand(group, pools[pool], reuse.tables[pool], reuse.tokens);
    pages[pool] =
        std::max(demand.peak(reuse.tokens, prompt_tokens, step_slots),
                 demand.peak(prompt_tokens, final_length, step_slots + sizes.draft_tokens()));
  }
  return pages;
}

std::span<const Token> tokens_before_media(const kv::PrefixHashes& hashes,
                                           std::span<const Token> tokens, std::uint64_t block,
                                           std::uint64_t block_tokens) {
  const std::uint64_t start = block * block_tokens;
  const std::uint64_t stop =
      std::min({start + block_tokens, tokens.size(), hashes.next_media(start)});
  return tokens.subspan(start, stop - start);
}

}  // namespace tiffin::block_manager

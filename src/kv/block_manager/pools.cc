#include "tiffin/pools.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <tuple>

#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::kv {
namespace {

// Returns the largest number up to `limit` for which `predicate` is true, or 0. `predicate` must be
// true for all numbers below any for which it is true.
template <class Predicate>
std::uint64_t largest(std::uint64_t limit, Predicate predicate) {
  std::uint64_t low = 0;
  while (low < limit) {
    const std::uint64_t middle = limit - ((limit - low) / 2);
    if (predicate(middle)) {
      low = middle;
    } else {
      limit = middle - 1;
    }
  }
  return low;
}

Status check_budget(const Budget& budget) {
  if (budget.max_tokens == 0 || budget.max_tokens > kMaxPromptTokens) {
    return invalid("max_tokens is {}; give 1 to {}", budget.max_tokens, kMaxPromptTokens);
  }
  if (std::max(budget.extra_tokens, budget.draft_tokens) > kMaxLookaheadTokens) {
    return invalid("there are {} extra and {} draft tokens; give at most {} of each",
                   budget.extra_tokens, budget.draft_tokens, kMaxLookaheadTokens);
  }
  return {};
}

}  // namespace

Pools::Pools(Layout layout, const Budget& budget)
    : layout_(std::move(layout)),
      pool_of_group_(layout_.groups().size()),
      max_tokens_(budget.max_tokens),
      extra_tokens_(budget.extra_tokens),
      draft_tokens_(budget.draft_tokens) {
  using Kind = std::tuple<std::uint64_t, Attention, std::uint32_t>;
  std::map<Kind, std::vector<std::size_t>> by_kind;
  for (std::size_t number = 0; number < layout_.groups().size(); ++number) {
    const Group& group = layout_.groups()[number];
    const std::uint64_t window = group.window != 0 ? group.window : UINT64_MAX;
    by_kind[{window, group.attention, group.block_tokens}].push_back(number);
  }
  for (const auto& [kind, groups] : by_kind) {
    std::map<std::uint32_t, std::uint64_t> bytes_of_stage;
    Pool pool{groups, std::get<Attention>(kind), 0, std::get<std::uint32_t>(kind)};
    for (const std::size_t group : groups) {
      pool_of_group_[group] = pools_.size();
      std::uint64_t& bytes = bytes_of_stage[layout_.groups()[group].stage];
      bytes += layout_.block_bytes(group);
      pool.page_bytes = std::max(pool.page_bytes, bytes);
    }
    pools_.push_back(std::move(pool));
  }
}

Result<Pools> Pools::create(const Layout& layout, const Budget& budget) {
  TIFFIN_TRY(check_budget(budget));
  if (std::ranges::any_of(layout.groups(),
                          [](const Group& group) { return group.canonical.has_value(); })) {
    return invalid(
        "pools cannot be sized for a canonical group; describe one rank's pages instead");
  }
  Pools result(layout, budget);
  result.max_tokens_ = largest(budget.max_tokens, [&](std::uint64_t tokens) {
    return result.fits_one_sequence(tokens, budget.memory_bytes);
  });
  if (result.max_tokens_ == 0) {
    for (std::size_t pool = 0; pool < result.pools_.size(); ++pool) {
      result.pools_[pool].pages = result.pages_for(pool, 1);
    }
    return invalid("{} of memory holds no sequence, since one token takes {}; give more",
                   format_size(budget.memory_bytes), format_size(result.bytes()));
  }
  for (Pool& pool : result.pools_) {
    const std::uint64_t group_window = layout.groups()[pool.groups[0]].window;
    if (pool.attention == Attention::kRecurrent) continue;
    pool.window =
        group_window != 0 ? std::min(group_window, result.max_tokens_) : result.max_tokens_;
  }
  TIFFIN_TRY(result.choose_shares(budget));
  result.divide(budget.memory_bytes);
  return result;
}

bool Pools::fits_one_sequence(std::uint64_t tokens, std::uint64_t memory_bytes) const {
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    const std::uint64_t pages = pages_for(pool, tokens);
    if (pages > std::min(kMaxPoolPages, memory_bytes / pools_[pool].page_bytes)) return false;
    memory_bytes -= pages * pools_[pool].page_bytes;
  }
  return true;
}

Status Pools::choose_shares(const Budget& budget) {
  if (!budget.shares.empty() && budget.shares.size() != pools_.size()) {
    return invalid("{} shares were given and the layout has {} pools; give one for each",
                   budget.shares.size(), pools_.size());
  }
  const std::uint64_t typical =
      budget.typical_tokens != 0 ? std::min(budget.typical_tokens, max_tokens_) : max_tokens_;
  double total = 0;
  for (std::size_t number = 0; number < pools_.size(); ++number) {
    Pool& pool = pools_[number];
    const auto page_bytes = static_cast<double>(pool.page_bytes);
    if (!budget.shares.empty()) {
      pool.share = budget.shares[number];
    } else if (budget.split == Split::kEqual) {
      pool.share = 1;
    } else if (pool.attention == Attention::kRecurrent) {
      pool.share = 2 * page_bytes;  // One sequence's state, plus a reusable snapshot.
    } else if (budget.split == Split::kWindow) {
      pool.share =
          static_cast<double>(pool.window) * page_bytes / static_cast<double>(pool.block_tokens);
    } else {
      pool.share = static_cast<double>(pages_for(number, typical)) * page_bytes;
    }
    if (!(pool.share > 0)) return invalid("a pool's share is {}; give more than 0", pool.share);
    total += pool.share;
  }
  if (!budget.shares.empty() && std::abs(total - 1) > 1e-3) {
    return invalid("the pools' shares add up to {:g}; make that 1", total);
  }
  for (Pool& pool : pools_) pool.share /= total;
  return {};
}

// A pool whose share cannot hold one longest sequence gets that minimum, and the others shrink.
void Pools::divide(std::uint64_t memory_bytes) {
  const auto fits_when_sharing = [&](std::uint64_t shared_bytes) {
    std::uint64_t left = memory_bytes;
    for (std::size_t number = 0; number < pools_.size(); ++number) {
      Pool& pool = pools_[number];
      // The margin keeps a share that is a whole number of pages from being rounded down.
      const double pages = pool.share * static_cast<double>(shared_bytes) /
                           static_cast<double>(pool.page_bytes) * (1 + 1e-12);
      pool.pages = std::max(pages_for(number, max_tokens_),
                            static_cast<std::uint64_t>(std::min<double>(pages, kMaxPoolPages)));
      if (pool.pages > left / pool.page_bytes) return false;
      left -= pool.pages * pool.page_bytes;
    }
    return true;
  };
  fits_when_sharing(largest(memory_bytes, fits_when_sharing));
}

std::uint64_t Pools::bytes() const {
  return std::accumulate(
      pools_.begin(), pools_.end(), std::uint64_t{0},
      [](std::uint64_t sum, const Pool& pool) { return sum + (pool.pages * pool.page_bytes); });
}

std::uint64_t Pools::pages_for(std::size_t pool, std::uint64_t tokens) const {
  const Group& group = layout_.groups()[pools_[pool].groups[0]];
  if (group.attention == Attention::kRecurrent) return 1;
  const std::uint64_t lookahead = extra_tokens_ + draft_tokens_;
  const std::uint64_t all = divide_up(tokens + lookahead, group.block_tokens);
  if (group.attention == Attention::kFull) return all;
  // A window that is not block-aligned can start on the last token of a block.
  const bool aligned =
      group.attention == Attention::kChunked && group.window % group.block_tokens == 0;
  const std::uint64_t before = aligned ? 0 : group.block_tokens - 1;
  return std::min(all, divide_up(before + group.window + lookahead, group.block_tokens));
}

std::uint64_t Pools::sequences(std::uint64_t tokens) const {
  if (tokens == 0 || tokens > max_tokens_) return 0;
  std::uint64_t fewest = UINT64_MAX;
  for (std::size_t pool = 0; pool < pools_.size(); ++pool) {
    fewest = std::min(fewest, pools_[pool].pages / pages_for(pool, tokens));
  }
  return fewest;
}

std::uint64_t Pools::available_tokens(std::span<const std::uint64_t> free_pages) const {
  std::uint64_t tightest = UINT64_MAX;
  for (std::size_t number = 0; number < pools_.size(); ++number) {
    const Pool& pool = pools_[number];
    const std::uint64_t pages = free_pages.empty() ? pool.pages : free_pages[number];
    if (pool.attention != Attention::kRecurrent || pages == 0) {
      tightest = std::min(tightest, pages * pool.block_tokens);
    }
  }
  if (tightest == UINT64_MAX) return max_tokens_;
  return tightest - std::min(tightest, extra_tokens_ + draft_tokens_);
}

}  // namespace tiffin::kv

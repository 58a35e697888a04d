// Divides an engine's KV memory into page pools, one for each kind of attention in its model.
#pragma once

#include <cstdint>
#include <vector>

#include "tiffin/kv.h"

namespace tiffin::kv {

inline constexpr std::uint64_t kMaxPoolPages = std::uint64_t{1} << 26;
inline constexpr std::uint64_t kMaxLookaheadTokens = std::uint64_t{1} << 16;

// How the memory is divided among the pools.
enum class Split : std::uint8_t {
  kDemand,  // To fit as many sequences of `typical_tokens` as possible.
  kWindow,  // In proportion to the window times the bytes per token.
  kEqual,
};

struct Budget {
  std::uint64_t memory_bytes = 0;               // On each rank.
  std::uint64_t max_tokens = kMaxPromptTokens;  // The longest sequence to support.
  std::uint64_t typical_tokens = 0;             // 0 means the longest sequence that fits.
  std::uint64_t extra_tokens = 0;               // Slots that a step may write after its last token.
  std::uint64_t draft_tokens = 0;               // The most draft tokens in one decoding step.
  Split split = Split::kDemand;
  std::vector<double> shares = {};  // Each pool's fraction of the memory. Overrides `split`.
};

// The pages of groups that have the same attention, window and block size. These groups allocate
// and free the same page numbers together.
struct Pool {
  std::vector<std::size_t> groups;
  Attention attention = Attention::kFull;
  // The attention window in tokens, capped at the longest sequence. 0 for recurrent state.
  std::uint64_t window = 0;
  std::uint64_t block_tokens = 0;
  // Over all its groups on one rank; in a pipeline, the largest stage.
  std::uint64_t page_bytes = 0;
  double share = 0;  // The fraction of the memory, before rounding down to pages.
  std::uint64_t pages = 0;
};

// The sizes of all pools. Together they stay within the budget and can hold one sequence of
// max_tokens(). Immutable and thread-safe. It allocates no pages itself.
class Pools {
 public:
  // Divides the budget. If a sequence of `budget.max_tokens` would not fit, max_tokens() is lowered
  // and the windows are capped at it, so no sequence attends to less than its model's window. Fails
  // with kInvalidArgument if the budget is invalid or too small for one token.
  static Result<Pools> create(const Layout& layout, const Budget& budget);

  const Layout& layout() const { return layout_; }
  // Returns the pools by increasing window, with recurrent state last.
  const std::vector<Pool>& pools() const { return pools_; }
  std::size_t pool_of(std::size_t group) const { return pool_of_group_[group]; }
  std::uint64_t max_tokens() const { return max_tokens_; }
  std::uint64_t extra_tokens() const { return extra_tokens_; }
  std::uint64_t draft_tokens() const { return draft_tokens_; }
  std::uint64_t bytes() const;

  // Returns the peak number of pages that a sequence uses in `pool` while it grows to `tokens`.
  std::uint64_t pages_for(std::size_t pool, std::uint64_t tokens) const;
  // Returns how many sequences of `tokens` fit at once, if they share no blocks.
  std::uint64_t sequences(std::uint64_t tokens) const;
  // Returns the token capacity of the free pages in the most constrained pool, minus the extra and
  // draft tokens. A recurrent pool is no constraint while it has a free page. `free_pages` has one
  // entry per pool; if it is empty, all pages count as free.
  std::uint64_t available_tokens(std::span<const std::uint64_t> free_pages = {}) const;

 private:
  Pools(Layout layout, const Budget& budget);
  bool fits_one_sequence(std::uint64_t tokens, std::uint64_t memory_bytes) const;
  Status choose_shares(const Budget& budget);
  void divide(std::uint64_t memory_bytes);

  Layout layout_;
  std::vector<Pool> pools_;
  std::vector<std::size_t> pool_of_group_;
  std::uint64_t max_tokens_;
  std::uint64_t extra_tokens_;
  std::uint64_t draft_tokens_;
};

}  // namespace tiffin::kv

// Divides an engine's memory for KV among the kinds of attention that its model has.
#pragma once

#include <cstdint>
#include <vector>

#include "tiffin/kv.h"

namespace tiffin::kv {

inline constexpr std::uint64_t kMaxPoolPages = std::uint64_t{1} << 26;
inline constexpr std::uint64_t kMaxLookaheadTokens = std::uint64_t{1} << 16;

enum class Split : std::uint8_t {
  kDemand,  // So that the most sequences of `typical_tokens` fit.
  kWindow,  // By window times bytes for each token.
  kEqual,
};

struct Budget {
  std::uint64_t memory_bytes = 0;               // On each rank.
  std::uint64_t max_tokens = kMaxPromptTokens;  // The longest sequence.
  std::uint64_t typical_tokens = 0;             // 0 is the longest that fits.
  std::uint64_t extra_tokens = 0;               // Slots that a step may write after its last token.
  std::uint64_t draft_tokens = 0;               // The most that a step of decoding speculates on.
  Split split = Split::kDemand;
  std::vector<double> shares = {};  // Of the memory, one for each pool, in place of `split`.
};

// Groups with the same attention, window and block size. They take and free the same page numbers
// together, in lockstep.
struct Pool {
  std::vector<std::size_t> groups;
  Attention attention = Attention::kFull;
  // The most tokens that its attention sees: at most the longest sequence. 0 for recurrent state.
  std::uint64_t window = 0;
  std::uint64_t block_tokens = 0;
  std::uint64_t page_bytes = 0;  // Of all its groups on one rank; in a pipeline, the fullest.
  double share = 0;              // Of the memory, before it was rounded down to pages.
  std::uint64_t pages = 0;
};

// Immutable. The pools together never exceed the budget, and hold one longest sequence.
class Pools {
 public:
  // If a sequence of `budget.max_tokens` would not fit, max_tokens() is less, and the windows are
  // clamped to it. No sequence ever sees less than its model's window.
  static Result<Pools> create(const Layout& layout, const Budget& budget);

  const Layout& layout() const { return layout_; }
  // By window, the smallest first, and recurrent state last.
  const std::vector<Pool>& pools() const { return pools_; }
  std::size_t pool_of(std::size_t group) const { return pool_of_group_[group]; }
  std::uint64_t max_tokens() const { return max_tokens_; }
  std::uint64_t extra_tokens() const { return extra_tokens_; }
  std::uint64_t draft_tokens() const { return draft_tokens_; }
  std::uint64_t bytes() const;

  // The most pages that a sequence holds at once on its way to `tokens`.
  std::uint64_t pages_for(std::size_t pool, std::uint64_t tokens) const;
  // How many sequences of that length fit together, if they share nothing.
  std::uint64_t sequences(std::uint64_t tokens) const;
  // The tokens in the free pages of the tightest pool, less extra and draft tokens. Recurrent state
  // limits nothing while it has a free page. With no argument, all pages are free.
  std::uint64_t available_tokens(std::span<const std::uint64_t> free_pages = {}) const;

 private:
  Pools(Layout layout, const Budget& budget);
  bool holds_one(std::uint64_t tokens, std::uint64_t memory_bytes) const;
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

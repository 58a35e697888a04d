// Defines which prefixes are hits. The store's lookups and the block manager share this logic.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "tiffin/kv.h"
#include "util/errors.h"

namespace tiffin::kv {

// A Range that has been validated against its prompt.
struct Bounds {
  std::uint64_t start;
  std::uint64_t stop;
};

inline Result<Bounds> bounds_of(const Prompt& prompt, const Range& range) {
  const std::uint64_t stop = range.stop.value_or(prompt.tokens());
  const std::uint64_t alignment = prompt.layout().alignment();
  if (range.start % alignment != 0 || range.start > stop || stop > prompt.tokens()) {
    return invalid(
        "tokens {} to {} are not a valid range: start at a multiple of {}, and stop within the "
        "prompt's {}",
        range.start, stop, alignment, prompt.tokens());
  }
  return Bounds{range.start, stop};
}

inline std::uint64_t align_down(const Layout& layout, std::uint64_t tokens) {
  return tokens - (tokens % layout.alignment());
}

// The blocks [first, end) of a group.
struct BlockRange {
  std::uint64_t first;
  std::uint64_t end;
};

// Returns the additional blocks that a sequence which can resume at `bounds.start` needs to resume
// at `bounds.stop`. Both bounds are aligned.
inline BlockRange needed_blocks(const Group& group, Bounds bounds) {
  return {std::max(bounds.start / group.block_tokens, first_needed_block(group, bounds.stop)),
          bounds.stop / group.block_tokens};
}

// Returns the largest aligned length within `bounds` for which `present(group, block)` is true for
// all needed blocks. A shorter prefix is not always a hit, since its window covers other blocks.
template <class Present>
std::uint64_t longest_hit(const Layout& layout, Bounds bounds, Present&& present) {
  const std::vector<Group>& groups = layout.groups();
  std::uint64_t end = align_down(layout, bounds.stop);
  for (std::size_t group = 0; group < groups.size(); ++group) {
    if (groups[group].attention != Attention::kFull) continue;
    BlockRange remaining = needed_blocks(groups[group], {bounds.start, end});
    while (remaining.first < remaining.end && present(group, remaining.first)) ++remaining.first;
    end = align_down(layout, remaining.first * groups[group].block_tokens);
  }
  // A missing block rules out every end between it and the current end, because the windows of all
  // those ends include it. Repeat until no group moves the end.
  for (std::uint64_t previous_end = UINT64_MAX; std::exchange(previous_end, end) != end;) {
    for (std::size_t group = 0; group < groups.size(); ++group) {
      if (groups[group].attention == Attention::kFull) continue;
      for (BlockRange remaining = needed_blocks(groups[group], {bounds.start, end});
           remaining.first < remaining.end;) {
        if (present(group, --remaining.end)) continue;
        end = align_down(layout, remaining.end * groups[group].block_tokens);
        remaining = needed_blocks(groups[group], {bounds.start, end});
      }
    }
  }
  return end;
}

// Sorts blocks by their last token, so that a transfer that is cut short still completes a prefix.
// `moves` has one group after another, each in order.
inline void sort_by_tokens(const Layout& layout, std::vector<Move>& moves) {
  const std::vector<Group>& groups = layout.groups();
  const auto end_token = [&](const Move& move) {
    return (move.number + std::uint64_t{1}) * groups[move.group].block_tokens;
  };
  for (auto first = moves.begin(); first != moves.end();) {
    const auto end = std::ranges::upper_bound(first, moves.end(), first->group, {}, &Move::group);
    std::ranges::inplace_merge(moves.begin(), first, end, {}, end_token);
    first = end;
  }
}

}  // namespace tiffin::kv

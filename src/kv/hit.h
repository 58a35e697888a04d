// What makes a prefix a hit, wherever its blocks lie.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "tiffin/kv.h"
#include "util/errors.h"

namespace tiffin::kv {

// A checked Range.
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

// Blocks `first` to `end` of a group.
struct Blocks {
  std::uint64_t first;
  std::uint64_t end;
};

// Those that a sequence which could go on at `start` lacks to go on at `stop`. Both are aligned.
inline Blocks needed_blocks(const Group& group, Bounds bounds) {
  return {std::max(bounds.start / group.block_tokens, first_needed_block(group, bounds.stop)),
          bounds.stop / group.block_tokens};
}

// The last aligned token within `bounds` for which `present(group, block)` holds for all needed
// blocks. A shorter prefix need not be a hit too: it may need another window.
template <class Present>
std::uint64_t longest_hit(const Layout& layout, Bounds bounds, Present&& present) {
  const std::vector<Group>& groups = layout.groups();
  std::uint64_t end = align_down(layout, bounds.stop);
  for (std::size_t group = 0; group < groups.size(); ++group) {
    if (groups[group].attention != Attention::kFull) continue;
    Blocks left = needed_blocks(groups[group], {bounds.start, end});
    while (left.first < left.end && present(group, left.first)) ++left.first;
    end = align_down(layout, left.first * groups[group].block_tokens);
  }
  // A gap rules out every end after it, since a window only moves back with its end.
  for (std::uint64_t settled = UINT64_MAX; std::exchange(settled, end) != end;) {
    for (std::size_t group = 0; group < groups.size(); ++group) {
      if (groups[group].attention == Attention::kFull) continue;
      for (Blocks left = needed_blocks(groups[group], {bounds.start, end});
           left.first < left.end;) {
        if (present(group, --left.end)) continue;
        end = align_down(layout, left.end * groups[group].block_tokens);
        left = needed_blocks(groups[group], {bounds.start, end});
      }
    }
  }
  return end;
}

// Orders blocks as a growing prefix needs them, so that what is cut short is still a prefix.
inline void sort_by_tokens(const Layout& layout, std::vector<Move>& moves) {
  const auto place = [&](const Move& move) {
    const std::uint64_t block_tokens = layout.groups()[move.group].block_tokens;
    return std::pair((move.number + std::uint64_t{1}) * block_tokens, move.group);
  };
  if (layout.groups().size() > 1) std::ranges::sort(moves, {}, place);
}

}  // namespace tiffin::kv

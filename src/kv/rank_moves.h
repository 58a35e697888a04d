// RankMoves selects the blocks of a transfer that concern one rank, and computes their keys.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kv/locations.h"
#include "kv/pages.h"

namespace tiffin::kv {

// The subset of `moves` whose groups are on this rank, with their keys. A key index refers to this
// subset, and a position refers to `moves`.
class RankMoves {
 public:
  RankMoves(const Pages::State& pages, std::span<const Move> moves) : pages_(pages), moves_(moves) {
    for (std::size_t group = 0; group < pages.groups.size(); ++group) {
      key_makers_.emplace_back(pages.layout, group, pages.groups[group].shard);
      block_bytes_.push_back(pages.layout.block_bytes(group));
    }
    for (std::size_t i = 0; i < moves.size(); ++i) {
      if (!pages.groups[moves[i].group].is_on_rank()) continue;
      positions_.push_back(i);
      // `link` is the block's hash in the prefix chain. The key also covers the group and shard.
      digests_.push_back(key_makers_[moves[i].group](moves[i].link));
    }
    keys_ = as_keys(digests_);
  }

  std::size_t size() const { return positions_.size(); }
  Keys keys() const { return keys_; }
  std::size_t position(std::size_t key_index) const { return positions_[key_index]; }
  std::uint64_t bytes(std::size_t key_index) const { return block_bytes_[move(key_index).group]; }

  // Only full-attention blocks have a parent, since only they are useless without the block before.
  std::optional<Digest> parent(std::size_t key_index) const {
    const Move& block = move(key_index);
    const bool chained = pages_.layout.groups()[block.group].attention == Attention::kFull;
    if (!chained || block.number == 0) return std::nullopt;
    return key_makers_[block.group](block.parent);
  }

  template <class Byte>
  void append_regions(std::size_t key_index, std::vector<BasicRegion<Byte>>& regions) const {
    pages_.groups[move(key_index).group].append_regions(move(key_index).page, regions);
  }

  // Returns one flag per move: false for this rank's moves, and true for those of other stages.
  std::vector<bool> initial_done_flags() const {
    std::vector<bool> done(moves_.size(), true);
    for (const std::size_t i : positions_) done[i] = false;
    return done;
  }

  const Move& move(std::size_t key_index) const { return moves_[positions_[key_index]]; }
  const Digest& digest(std::size_t key_index) const { return digests_[key_index]; }
  BlockId id(std::size_t key_index) const {
    const Move& block = move(key_index);
    return {block.group, pages_.groups[block.group].shard, block.number};
  }
  const Pages::State& pages() const { return pages_; }

 private:
  const Pages::State& pages_;
  std::span<const Move> moves_;
  std::vector<KeyMaker> key_makers_;
  std::vector<std::uint64_t> block_bytes_;
  std::vector<std::size_t> positions_;
  std::vector<Digest> digests_;
  std::vector<std::string_view> keys_;
};

}  // namespace tiffin::kv

#include "kv/rank_moves.h"

namespace tiffin::kv {

RankMoves::RankMoves(const Pages::State& pages, std::span<const Move> moves)
    : pages_(pages), moves_(moves) {
  for (const Group& group : pages.layout.groups()) layer_bytes_.push_back(kv::layer_bytes(group));
}

RankMoves RankMoves::to_load(const Pages::State& pages, std::span<const Move> moves,
                             const Locations::State& found) {
  RankMoves selected(pages, moves);
  ObjectKeys key_of(pages.layout);
  for (std::size_t i = 0; i < moves.size(); ++i) {
    const Pages::State::GroupMemory& held = pages.groups[moves[i].group];
    if (!held.is_on_rank()) continue;
    const LayerSplit* other = found.split_of(pages.layout, moves[i].group, moves[i].number);
    for (const LayerRange layers : other != nullptr ? *other : std::span(&held.range, 1)) {
      if (layers.intersect(held.range).size() > 0) selected.add(i, layers, key_of);
    }
  }
  selected.keys_ = as_keys(selected.digests_);
  return selected;
}

// Each saver takes one run of a group's blocks, so that most blocks are committed with their
// parents. The first block's number rotates the runs, or one saver would get every short save.
RankMoves RankMoves::to_save(const Pages::State& pages, std::span<const Move> moves) {
  RankMoves selected(pages, moves);
  ObjectKeys key_of(pages.layout);
  std::vector<std::uint64_t> blocks(pages.groups.size());
  for (const Move& move : moves) ++blocks[move.group];
  std::vector<std::uint64_t> seen(pages.groups.size());
  for (std::size_t i = 0; i < moves.size(); ++i) {
    const std::uint32_t group = moves[i].group;
    const Pages::State::GroupMemory& held = pages.groups[group];
    const std::uint64_t run = seen[group]++ * held.savers / blocks[group];
    const std::uint64_t saver = (run + (moves[0].number / held.blocks_per_page)) % held.savers;
    if (held.is_on_rank() && saver == held.saver) selected.add(i, held.range, key_of);
  }
  selected.keys_ = as_keys(selected.digests_);
  return selected;
}

void RankMoves::add(std::size_t move_index, LayerRange layers, ObjectKeys& key_of) {
  const Move& move = moves_[move_index];
  const Pages::State::GroupMemory& held = pages_.groups[move.group];
  for (std::uint32_t shard = held.shard; shard < held.shard + held.shards; ++shard) {
    const ChainId chain{move.group, shard, layers};
    objects_.push_back({static_cast<std::uint32_t>(move_index), chain});
    digests_.push_back(key_of(chain, move.link));
  }
}

std::optional<Digest> RankMoves::parent(std::size_t key_index) const {
  const Move& block = move(key_index);
  const bool chained = pages_.layout.groups()[block.group].attention == Attention::kFull;
  if (!chained || block.number == 0) return std::nullopt;
  // A key is the XOR of its block's hash and its chain's digest, so this swaps the hash.
  Digest key = digests_[key_index];
  for (std::size_t i = 0; i < key.size(); ++i)
    key[i] = static_cast<char>(key[i] ^ block.link[i] ^ block.parent[i]);
  return key;
}

std::vector<bool> RankMoves::done_by_move(const std::vector<bool>& done_by_key) const {
  std::vector<bool> done(moves_.size(), true);
  for (std::size_t key_index = 0; key_index < size(); ++key_index) {
    if (!done_by_key[key_index]) done[objects_[key_index].move_index] = false;
  }
  return done;
}

}  // namespace tiffin::kv

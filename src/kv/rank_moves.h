// RankMoves lists the stored objects that one rank loads or saves in a transfer, and their keys.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kv/locations.h"
#include "kv/pages.h"

namespace tiffin::kv {

// A key index refers to this list. The objects of one move are adjacent in it, ordered by their
// layers and then by shard. The pages and the moves must outlive it.
class RankMoves {
 public:
  // `found` has the blocks that are stored in another split than the engine's own.
  static RankMoves to_load(const Pages::State& pages, std::span<const Move> moves,
                           const Locations::State& found);
  // Leaves out the blocks of the other savers.
  static RankMoves to_save(const Pages::State& pages, std::span<const Move> moves);

  RankMoves(RankMoves&&) = default;  // A copy's keys would point into the original.

  std::size_t size() const { return objects_.size(); }
  Keys keys() const { return keys_; }
  const Digest& digest(std::size_t key_index) const { return digests_[key_index]; }
  const Move& move(std::size_t key_index) const { return moves_[objects_[key_index].move_index]; }
  const ChainId& chain(std::size_t key_index) const { return objects_[key_index].chain; }
  ObjectId id(std::size_t key_index) const { return {chain(key_index), move(key_index).number}; }
  const Pages::State& pages() const { return pages_; }
  const Pages::State::GroupMemory& memory(std::size_t key_index) const {
    return pages_.groups[chain(key_index).group];
  }
  Pages::State::Position position(std::size_t key_index) const {
    const Move& block = move(key_index);
    return memory(key_index).position_of(block.page, block.number, chain(key_index).shard);
  }

  std::uint64_t layer_bytes(std::size_t key_index) const {
    return layer_bytes_[chain(key_index).group];
  }
  std::uint64_t stored_bytes(std::size_t key_index) const {
    return layer_bytes(key_index) * chain(key_index).layers.size();
  }
  // An object of another split may have layers that this rank does not hold.
  LayerRange held_layers(std::size_t key_index) const {
    return chain(key_index).layers.intersect(memory(key_index).range);
  }
  std::uint64_t held_bytes(std::size_t key_index) const {
    return layer_bytes(key_index) * held_layers(key_index).size();
  }
  // Returns where `layer` starts in the stored object.
  std::uint64_t offset_of(std::size_t key_index, std::uint32_t layer) const {
    return layer_bytes(key_index) * (layer - chain(key_index).layers.first);
  }

  // Appends the regions of the held layers.
  template <class Byte>
  void append_regions(std::size_t key_index, std::vector<BasicRegion<Byte>>& regions) const {
    memory(key_index).append_regions(position(key_index), held_layers(key_index), regions);
  }

  // Only full-attention blocks have a parent, since only they are useless without the block before.
  std::optional<Digest> parent(std::size_t key_index) const;

  // Converts a flag for each key to one for each move, which is true if all of its keys' are.
  std::vector<bool> done_by_move(const std::vector<bool>& done_by_key) const;

 private:
  struct Object {
    std::uint32_t move_index;
    ChainId chain;
  };

  RankMoves(const Pages::State& pages, std::span<const Move> moves);
  void add(std::size_t move_index, LayerRange layers, ObjectKeys& key_of);

  const Pages::State& pages_;
  std::span<const Move> moves_;
  std::vector<std::uint64_t> layer_bytes_;  // By group.
  std::vector<Object> objects_;
  std::vector<Digest> digests_;
  std::vector<std::string_view> keys_;
};

}  // namespace tiffin::kv

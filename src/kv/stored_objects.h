// Defines the objects in which a block is stored, and their keys.
//
// A block has one object for each shard. A canonical block has one for each shard and pipeline
// stage of the engine that saved it: stages cannot write to one object, and one object for each
// layer would multiply the index and every lookup. So readers accept any split of the layers.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "tiffin/kv.h"

namespace tiffin::kv {

// The layers [first, end), as positions in Group::layers.
struct LayerRange {
  std::uint32_t first = 0;
  std::uint32_t end = 0;

  std::uint32_t size() const { return end > first ? end - first : 0; }
  LayerRange intersect(LayerRange other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
  auto operator<=>(const LayerRange&) const = default;
};

// Consecutive, non-empty ranges that cover a group's layers: one for each stage that has some.
using LayerSplit = std::vector<LayerRange>;

LayerRange all_layers(const Group& group);
// The result is empty if `stage` has none of the group's layers.
LayerRange layers_of_stage(const Group& group, std::uint32_t stage);
// Returns the split in which this engine saves the group.
LayerSplit own_split(const Group& group);
bool is_split_of(const LayerSplit& split, const Group& group);

inline std::uint32_t page_tokens(const Group& group) {
  return group.canonical ? group.canonical->page_tokens : group.block_tokens;
}
inline std::uint32_t blocks_per_page(const Group& group) {
  return page_tokens(group) / group.block_tokens;
}
// Returns the bytes of one block in one shard and layer.
std::uint64_t layer_bytes(const Group& group);

// The objects of a prompt that differ only in their block. Each is the parent of the next.
struct ChainId {
  std::uint32_t group;
  std::uint32_t shard;
  LayerRange layers;

  auto operator<=>(const ChainId&) const = default;
};

// One stored object, which has one key.
struct ObjectId {
  ChainId chain;
  std::uint32_t block;

  auto operator<=>(const ObjectId&) const = default;
};

// Converts block hashes into the keys of one chain. Both operands are digests, so XOR is as strong
// as hashing again, and more groups and shards cost no more hashing.
class KeyMaker {
 public:
  KeyMaker(const Layout& layout, const ChainId& chain);

  Digest operator()(const Digest& block_hash) const {
    using Words = std::array<std::uint64_t, 2>;
    const auto left = std::bit_cast<Words>(block_hash);
    const auto right = std::bit_cast<Words>(chain_digest_);
    return std::bit_cast<Digest>(Words{left[0] ^ right[0], left[1] ^ right[1]});
  }

 private:
  Digest chain_digest_;
};

// A map from chains to values that is cheap enough to consult for every key.
template <class Value>
class ChainMap {
 public:
  // Constructs a missing value from `arguments`. The reference lasts until the next call.
  template <class... Arguments>
  Value& find_or_add(const ChainId& chain, const Arguments&... arguments) {
    if (chain.group >= groups_.size()) groups_.resize(chain.group + 1);
    std::vector<Entries>& shards = groups_[chain.group];
    if (chain.shard >= shards.size()) shards.resize(chain.shard + 1);
    for (auto& [layers, value] : shards[chain.shard]) {
      if (layers == chain.layers) return value;
    }
    return shards[chain.shard].emplace_back(chain.layers, Value(arguments...)).second;
  }

 private:
  using Entries = std::vector<std::pair<LayerRange, Value>>;

  std::vector<std::vector<Entries>> groups_;
};

// Computes the key of any object of a layout, which must outlive it.
class ObjectKeys {
 public:
  explicit ObjectKeys(const Layout& layout) : layout_(layout) {}

  Digest operator()(const ChainId& chain, const Digest& block_hash) {
    return makers_.find_or_add(chain, layout_, chain)(block_hash);
  }

 private:
  const Layout& layout_;
  ChainMap<KeyMaker> makers_;
};

}  // namespace tiffin::kv

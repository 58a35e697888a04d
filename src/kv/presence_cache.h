// Looks up which of a prompt's blocks the store has, and caches the results for one call.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "client/block_lookups.h"
#include "client/lookup.h"
#include "kv/hit.h"
#include "kv/locations.h"

namespace tiffin::kv {

// Looks up blocks lazily, a batch at a time. A short hit is therefore cheap however long the prompt
// is, and the cost for a sliding window depends only on the window's length. In a cluster, where
// each batch costs a round of messages, the first batch covers all groups and the whole range.
//
// A canonical block that the engine's own split of the layers lacks is looked up in other splits.
class PresenceCache {
 public:
  // A block is present only if all of its shards are. has() is called only for blocks within
  // `bounds`. `call` and `hashes` must outlive the cache.
  PresenceCache(const client::Call& call, const PrefixHashes& hashes, Bounds bounds,
                client::FindOptions options);
  // Looks up only this rank's shards, and treats the groups of other stages as present. So are the
  // blocks that have a location in `leased`, if that describes this prompt.
  PresenceCache(const client::Call& call, const PrefixHashes& hashes, Bounds bounds,
                client::FindOptions options, const Pages::State& rank, const Locations& leased);

  bool has(std::size_t group, std::uint64_t block) {
    return (has_in(group, 0, block) || has_in_other_split(group, block)) &&
           (!has_found_in_object_store() || is_in_reach(group, block));
  }
  // Returns the first lookup error. The blocks of a failed lookup count as absent.
  Status status() const { return status_; }

  // A block that needs the node's object store is present only if it ends by this token. With 0,
  // lookups no longer ask that tier.
  void use_object_store_until(std::uint64_t tokens) { object_store_end_ = tokens; }
  bool has_found_in_object_store() const { return !in_object_store_.empty(); }
  // These return the objects that `bounds` needs and that only the object store has: sorted by id,
  // and as keys in the order of their tokens.
  std::vector<ObjectId> object_store_ids(Bounds bounds) const;
  std::vector<Digest> object_store_keys(Bounds bounds) const;

  // Returns the keys of all objects of these blocks that this cache looks up.
  std::vector<Digest> keys(std::span<const Move> moves) const;
  // Returns the same objects as keys(), in the same order.
  std::vector<ObjectId> ids(std::span<const Move> moves) const;
  // Returns the blocks that were found on other nodes or in other splits, for a hit of `tokens`.
  Locations locations(std::uint64_t tokens) const;
  // Starts reading the blocks that `bounds` needs and that lookups found on disk.
  void read_ahead(Bounds bounds) const;
  // Adds the tokens of `requested` to `counts`, along with the keys and bytes that missed. The hit
  // ends at token `found`. Tokens from `delivered` to `found` were lost during the load.
  void count(Bounds requested, std::uint64_t found, std::uint64_t delivered,
             shm::ReadCounters& counts);

 private:
  using LookupResult = shm::LookupResult;
  // What is known of a group's blocks in one split of its layers.
  struct SplitState {
    LayerSplit split;
    std::vector<std::pair<ChainId, KeyMaker>> chains;  // Those that this cache looks up.
    std::vector<std::optional<LookupResult>> blocks;   // Unset until the block is looked up.
  };
  struct GroupState {
    const SplitState& split_of(std::uint64_t block) const { return splits[found_in[block]]; }

    std::uint64_t layer_bytes = 0;
    // The shards and layers to look up.
    std::uint32_t first_shard = 0;
    std::uint32_t shards = 0;
    LayerRange layers;
    std::vector<SplitState> splits;              // The first is the engine's own.
    std::vector<std::uint8_t> found_in;          // For each block, an index into `splits`.
    std::vector<std::uint64_t> searched_blocks;  // Those for which find_split() gave nothing new.
  };
  struct OnDisk {
    std::size_t group;
    std::size_t split;
    std::uint64_t block;
    shm::Slot slot;
  };

  struct InObjectStore {
    ObjectId id;
    std::size_t split;
  };

  // The keys of some blocks in the splits of one index, with each block's objects together.
  struct KeyBatch {
    std::size_t split;
    std::vector<ObjectId> ids = {};
    std::vector<Digest> keys = {};
  };

  bool has_in(std::size_t group, std::size_t split, std::uint64_t block) {
    const std::optional<LookupResult>& result = groups_[group].splits[split].blocks[block];
    if (!result) look_up_batch(group, split, block);
    return shm::is_hit(result.value_or(LookupResult::kAbsent));
  }
  bool has_in_other_split(std::size_t group, std::uint64_t block);
  bool is_in_reach(std::size_t group, std::uint64_t block) const;
  bool asks_object_store() const {
    return object_store_end_ > 0 && call_.session().has_object_store();
  }
  bool search_for_split(std::size_t group, std::uint64_t block);
  void add_group(std::uint32_t first_shard, std::uint32_t shards, LayerRange layers);
  // Returns the split's index, or nothing if the group has too many.
  std::optional<std::size_t> find_or_add_split(std::size_t group, const LayerSplit& split);
  void add_leased(const Locations::State& leased);
  void look_up_batch(std::size_t group, std::size_t split, std::uint64_t block);
  Bounds cluster_batch_bounds(std::size_t group, std::size_t split, std::uint64_t block) const;
  void add_to_batch(std::size_t group, BlockRange blocks, KeyBatch& batch) const;
  std::uint64_t bytes_of(const ChainId& chain) const {
    return groups_[chain.group].layer_bytes * chain.layers.size();
  }
  Result<std::vector<LookupResult>> look_up(const KeyBatch& batch, bool in_cluster);
  Status find_in_cluster(const KeyBatch& batch, std::span<const std::size_t> missing,
                         std::span<LookupResult> results);
  Status find_in_object_store(const KeyBatch& batch, std::span<LookupResult> results);

  const client::Call& call_;
  const PrefixHashes& hashes_;
  Bounds bounds_;
  client::FindOptions options_;
  std::vector<GroupState> groups_;
  LocationsBuilder locations_;
  std::vector<OnDisk> on_disk_;
  std::vector<InObjectStore> in_object_store_;
  std::uint64_t object_store_end_ = UINT64_MAX;
  Status status_;
};

}  // namespace tiffin::kv

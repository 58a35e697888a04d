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
    if (!groups_[group].blocks[block]) look_up_batch(group, block);
    return shm::is_hit(groups_[group].blocks[block].value_or(LookupResult::kAbsent));
  }
  // Returns the first lookup error. The blocks of a failed lookup count as absent.
  Status status() const { return status_; }

  // Returns the keys of these blocks, on every shard that this cache looks up.
  std::vector<Digest> keys(std::span<const Move> moves) const;
  // Returns the same blocks and shards as keys(), in the same order.
  std::vector<BlockId> ids(std::span<const Move> moves) const;
  // Returns where the blocks are that were found on other nodes, for a hit of `tokens`.
  Locations locations(std::uint64_t tokens) const { return locations_.build(hashes_, tokens); }
  // Starts reading the blocks that `bounds` needs and that lookups found on disk.
  void read_ahead(Bounds bounds) const;
  // Adds the tokens of `requested` to `counts`, along with the keys and bytes that missed. The hit
  // ends at token `found`. Tokens from `delivered` to `found` were lost during the load.
  void count(Bounds requested, std::uint64_t found, std::uint64_t delivered,
             shm::ReadCounters& counts);

 private:
  using LookupResult = shm::LookupResult;
  struct GroupState {
    std::uint64_t block_bytes = 0;
    std::uint32_t first_shard = 0;
    std::vector<KeyMaker> shards;
    std::vector<std::optional<LookupResult>> blocks;  // Unset until the block is looked up.
  };
  struct OnDisk {
    std::size_t group;
    std::uint64_t block;
    shm::Slot slot;
  };

  // The keys of some blocks, each followed by its other shards.
  struct KeyBatch {
    std::vector<BlockId> ids;
    std::vector<Digest> keys;
  };

  void add_leased(const Locations::State& leased);
  void look_up_batch(std::size_t group, std::uint64_t block);
  Bounds cluster_batch_bounds(std::size_t group, std::uint64_t block) const;
  void add_to_batch(std::size_t group, BlockRange blocks, KeyBatch& batch) const;
  Result<std::vector<LookupResult>> look_up(const KeyBatch& batch, bool in_cluster);
  Status find_in_cluster(const KeyBatch& batch, std::span<const std::size_t> missing,
                         std::span<LookupResult> results);

  const client::Call& call_;
  const PrefixHashes& hashes_;
  Bounds bounds_;
  client::FindOptions options_;
  std::vector<GroupState> groups_;
  LocationsBuilder locations_;
  std::vector<OnDisk> on_disk_;
  Status status_;
};

}  // namespace tiffin::kv

// Looks up which of a prompt's blocks the store has, and caches the results for one call.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "client/call.h"
#include "kv/hit.h"
#include "kv/prefix_hashes.h"

namespace tiffin::kv {

// Looks up blocks lazily, a batch at a time. A short hit is therefore cheap however long the prompt
// is, and the cost for a sliding window depends only on the window's length.
class PresenceCache {
 public:
  // A block is present only if all of its shards are. The arguments must outlive the cache.
  PresenceCache(const client::Call& call, const PrefixHashes& hashes);
  // Looks up only this rank's shards, and treats the groups of other stages as present.
  PresenceCache(const client::Call& call, const PrefixHashes& hashes, const Pages::State& rank);

  bool has(std::size_t group, std::uint64_t block) {
    if (!groups_[group].blocks[block]) look_up_batch(group, block);
    return shm::is_hit(groups_[group].blocks[block].value_or(LookupResult::kAbsent));
  }
  // Returns the first lookup error. The blocks of a failed lookup count as absent.
  Status status() const { return status_; }

  // Returns the keys of these blocks, on every shard that this cache looks up.
  std::vector<Digest> keys(std::span<const Move> moves) const;
  // Starts reading the blocks that `bounds` needs and that lookups found on disk.
  void read_ahead(Bounds bounds) const;
  // Adds the tokens of `requested` to `counts`, along with the keys and bytes that missed. The hit
  // ends at token `found`. Tokens from `delivered` to `found` were lost during the load.
  void count(Bounds requested, std::uint64_t found, std::uint64_t delivered,
             shm::ReadCounters& counts);

 private:
  using LookupResult = shm::LookupResult;
  struct GroupState {
    std::vector<KeyMaker> shards;
    std::vector<std::optional<LookupResult>> blocks;  // Unset until the block is looked up.
  };
  struct OnDisk {
    std::size_t group;
    std::uint64_t block;
    shm::Slot slot;
  };

  void look_up_batch(std::size_t group, std::uint64_t block);

  const client::Call& call_;
  const PrefixHashes& hashes_;
  std::vector<GroupState> groups_;
  std::vector<OnDisk> on_disk_;
  Status status_;
};

}  // namespace tiffin::kv

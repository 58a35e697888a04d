// Which of a prompt's blocks a store has.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "client/call.h"
#include "kv/chains.h"
#include "kv/hit.h"

namespace tiffin::kv {

// Looks blocks up a stretch at a time, when first asked about one. So a short hit costs little
// however long the prompt is, and a window costs no more than its length.
class Census {
 public:
  // Counts a block only if every shard has it. The arguments must outlive this.
  Census(const client::Call& call, const Chains& chains);
  // Asks about this rank's shards alone, and counts the groups of other stages as present.
  Census(const client::Call& call, const Chains& chains, const Pages::State& rank);

  bool has(std::size_t group, std::uint64_t block) {
    if (!groups_[group].blocks[block]) look_around(group, block);
    return index::is_hit(groups_[group].blocks[block].value_or(Fate::kAbsent));
  }
  // A failed look-up finds nothing, and is reported here.
  Status status() const { return status_; }

  // The keys of these blocks on the shards in question.
  std::vector<Digest> keys(std::span<const Move> moves) const;
  // Starts reading those blocks that the range needs and that were seen on disk.
  void read_ahead(Bounds bounds) const;
  // Counts the tokens of `asked`, and the keys and bytes that it needs beyond the hit. The hit ends
  // at `found`, and what lies after `delivered` was lost on its way.
  void count(Bounds asked, std::uint64_t found, std::uint64_t delivered, index::Tally& counts);

 private:
  using Fate = index::Fate;
  struct OfGroup {
    std::vector<KeyMaker> shards;
    std::vector<std::optional<Fate>> blocks;  // Nothing until it has been looked up.
  };
  struct OnDisk {
    std::size_t group;
    std::uint64_t block;
    index::Slot slot;
  };

  void look_around(std::size_t group, std::uint64_t block);

  const client::Call& call_;
  const Chains& chains_;
  std::vector<OfGroup> groups_;
  std::vector<OnDisk> on_disk_;
  Status status_;
};

}  // namespace tiffin::kv

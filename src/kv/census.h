// Which of a prompt's blocks a store has.
#pragma once

#include <cstdint>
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
    if (groups_[group].blocks[block] == Known::kNothing) look_around(group, block);
    return groups_[group].blocks[block] == Known::kPresent;
  }
  // A failed look-up finds nothing, and is reported here.
  Status status() const { return status_; }

  // The keys of these blocks on the shards in question.
  std::vector<Digest> keys(std::span<const Move> moves) const;
  // Starts reading those blocks that the range needs and that were seen on disk.
  void read_ahead(Bounds bounds) const;
  // How many keys the range needs.
  std::uint64_t count_needed(Bounds bounds) const;

 private:
  enum class Known : std::uint8_t { kNothing, kAbsent, kPresent };
  struct OfGroup {
    std::vector<KeyMaker> shards;
    std::vector<Known> blocks;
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

// The internal state of Locations: runs of consecutive blocks that are on one node.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kv/prefix_hashes.h"

namespace tiffin::kv {

// One block on one shard, which has one key.
struct BlockId {
  std::uint32_t group;
  std::uint32_t shard;
  std::uint32_t block;

  auto operator<=>(const BlockId&) const = default;
};

struct Locations::State {
  struct Run {
    BlockId first;
    std::uint32_t blocks;
    std::uint32_t node;  // An index into `nodes`.
  };

  // Returns an index into `nodes`, or nothing if the block's location is unknown.
  std::optional<std::uint32_t> node_of(const BlockId& id) const;
  // Whether the clients of a node keep reading this block from other nodes. That also holds for all
  // earlier blocks of its prompt, even if the node has forgotten them.
  bool is_hot(const BlockId& id) const {
    return id.group < hot_blocks.size() && id.block < hot_blocks[id.group];
  }
  // Whether these are the locations of a prefix of this prompt.
  bool describes(const PrefixHashes& hashes) const;

  std::vector<std::string> nodes;         // HOST:PORT.
  std::vector<Run> runs;                  // Sorted by `first`.
  std::vector<std::uint32_t> hot_blocks;  // For each group, the number of leading hot blocks.
  std::uint64_t tokens = 0;               // The length of the prefix.
  Digest last_hash{};                     // The first group's block hash at the prefix's end.
};

class LocationsBuilder {
 public:
  // Returns the number by which add() refers to each of these addresses.
  std::vector<std::uint32_t> add_nodes(std::span<const std::string> addresses);
  // Each block may be added once. Blocks that are added in ascending order share a run.
  void add(const BlockId& id, std::uint32_t node, bool is_hot);
  // Returns the locations so far, as those of the prompt's first `tokens`, which are aligned.
  Locations build(const PrefixHashes& hashes, std::uint64_t tokens) const;

 private:
  Locations::State state_;
  std::map<std::string, std::uint32_t> node_numbers_;
  // By group and shard: the index of the latest run plus 1, or 0 if there is none.
  std::vector<std::vector<std::size_t>> latest_runs_;
};

}  // namespace tiffin::kv

// The internal state of Locations: runs of consecutive objects that are on one node, and runs of
// blocks that are stored in another split of the layers than the engine's own.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kv/prefix_hashes.h"
#include "kv/stored_objects.h"

namespace tiffin::kv {

struct Locations::State {
  struct Run {
    ObjectId first;
    std::uint32_t blocks;
    std::uint32_t node;  // An index into `nodes`.
  };
  struct SplitRun {
    std::uint32_t group;
    std::uint32_t first_block;
    std::uint32_t blocks;
    std::uint32_t split;  // An index into `splits`.
  };

  // Returns null for a block in the layout's own split.
  const LayerSplit* split_of(const Layout& layout, std::size_t group, std::uint64_t block) const;
  // Returns an index into `nodes`, or nothing if the block's location is unknown.
  std::optional<std::uint32_t> node_of(const ObjectId& id) const;
  // Whether the clients of a node keep reading this block from other nodes. That also holds for all
  // earlier blocks of its prompt, even if the node has forgotten them.
  bool is_hot(const ObjectId& id) const {
    return id.chain.group < hot_blocks.size() && id.block < hot_blocks[id.chain.group];
  }
  // Whether these are the locations of a prefix of this prompt.
  bool describes(const PrefixHashes& hashes) const;

  std::vector<std::string> nodes;         // HOST:PORT.
  std::vector<Run> runs;                  // Sorted by `first`.
  std::vector<std::uint32_t> hot_blocks;  // For each group, the number of leading hot blocks.
  std::uint64_t tokens = 0;               // The length of the prefix.
  Digest last_hash{};                     // The first group's block hash at the prefix's end.
  std::vector<LayerSplit> splits;
  std::vector<SplitRun> split_runs;  // Sorted by group, and then by block.
};

class LocationsBuilder {
 public:
  // Returns the number by which add() refers to each of these addresses.
  std::vector<std::uint32_t> add_nodes(std::span<const std::string> addresses);
  // Each object may be added once. Those that are added in ascending order share a run.
  void add(const ObjectId& id, std::uint32_t node, bool is_hot);
  // Records a block that is not in the engine's own split. Call it by ascending group and block.
  void add_split(std::uint32_t group, std::uint32_t block, const LayerSplit& split);
  void copy_splits(const Locations::State& other);
  // Returns the locations so far, as those of the prompt's first `tokens`, which are aligned.
  Locations build(const PrefixHashes& hashes, std::uint64_t tokens) const;

 private:
  Locations::State state_;
  std::map<std::string, std::uint32_t> node_numbers_;
  ChainMap<std::size_t> latest_runs_;  // The index of the latest run plus 1, or 0 if there is none.
};

}  // namespace tiffin::kv

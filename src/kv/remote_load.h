// The parts of a load that concern other nodes: where its blocks are, and how their bytes travel.
#pragma once

#include "client/direct_fetch.h"
#include "kv/rank_moves.h"

namespace tiffin::kv {

// What a load knows about its blocks before it looks them up.
struct LoadHints {
  Locations locations;
  bool is_leased = false;   // A lease has reported the read.
  bool is_planned = false;  // The load is a plan's, which other ranks probably run too.
  // Sorted. They count as the object store's hits, even if they are in memory by now.
  std::vector<ObjectId> from_object_store = {};
};

class RemoteLoad {
 public:
  using Copy = std::function<Status(std::span<const client::StagedValue>)>;

  // The arguments must outlive this object.
  RemoteLoad(client::Call& call, const RankMoves& selected, client::Lookup& lookup)
      : call_(call), selected_(selected), lookup_(lookup) {}

  // Runs the lookup. Only the blocks that are neither local nor in `hints` cost a request.
  Status look_up(const LoadHints& hints);
  // Loads the remote blocks of `wanted`, and sets their keys' flags in `loaded`. Those that it
  // reads through the local node go to `copy`, which must set their flags. It removes the blocks
  // from `wanted`, except those whose pages are too fragmented for a socket.
  Status run(std::vector<std::size_t>& wanted, std::vector<bool>& loaded, const Copy& copy);

 private:
  Status find_unknown(std::span<const std::size_t> key_indices, const LoadHints& hints);
  void add_hint(std::size_t key_index, std::uint32_t node, bool is_hot);
  Status read_through_node(std::span<const std::size_t> wanted, const Copy& copy);
  Status read_directly(std::vector<std::size_t>& wanted, std::vector<bool>& loaded);

  client::Call& call_;
  const RankMoves& selected_;
  client::Lookup& lookup_;
  // For each group, the number of leading blocks that go through the local node.
  std::vector<std::uint64_t> pulled_blocks_;
};

}  // namespace tiffin::kv

// Locator finds the nodes that have a client's keys. It also remembers which blocks are hot: those
// that local clients have read twice from other nodes, and so read through this node from then on.
#pragma once

#include "protocol/wire/block_messages.h"
#include "server/cluster/directory/location_query.h"
#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

class Locator {
 public:
  explicit Locator(const ClusterContext& context) : context_(context) {}

  Result<wire::Locations> find(const wire::Find& request, const Time& deadline) const;
  // Returns whether each remote block is hot. With `is_read`, it first records a read of each.
  std::vector<bool> hot_blocks(std::span<const Digest> digests, bool is_read);
  // Calls pull_blocks(), and counts its blocks.
  Result<wire::NumberReply> pull(const wire::PullBlocks& request, const Time& deadline);
  std::uint64_t hot_blocks_fetched() const { return pulled_blocks_; }

 private:
  static constexpr std::size_t kMaxRememberedReads = std::size_t{1} << 20U;

  ClusterContext context_;
  std::atomic<std::uint64_t> pulled_blocks_ = 0;
  std::mutex mutex_;  // Guards the next member.
  // A direct-mapped cache of the blocks that were recently read from another node. An entry is the
  // low half of a digest, with its lowest bit set once the block has been read twice.
  std::vector<std::uint64_t> remote_reads_;
};

}  // namespace tiffin::cluster

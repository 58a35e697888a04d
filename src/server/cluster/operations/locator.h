// Locator finds the nodes that have a client's keys. It also replicates hot blocks to this node:
// those that local clients read twice from other nodes.
#pragma once

#include "server/cluster/common/key_batches.h"
#include "server/cluster/directory/location_query.h"
#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

class Locator {
 public:
  explicit Locator(const ClusterContext& context);

  Status start() {
    return thread_.start("tiffin-hot-copy", [this] { return fetch_hot_blocks(); });
  }
  void stop() { thread_.stop(); }

  // Hot blocks are tracked only for a client that `shares_memory`, as no other would gain.
  Result<wire::Locations> find(const wire::Find& request, bool shares_memory, const Time& deadline);
  std::uint64_t hot_blocks_fetched() const { return hot_blocks_fetched_; }

 private:
  static constexpr std::size_t kRememberedReads = std::size_t{1} << 18U;
  static constexpr std::size_t kMaxHotBlocks = 16384;

  void track_remote_reads(const View& view, const wire::Keys& keys, std::span<const Digest> digests,
                          const LocationQuery& query);
  Time fetch_hot_blocks();
  Result<wire::NumberReply> send_hot_blocks(const RequestReplicas& request) const;

  ClusterContext context_;
  std::atomic<std::uint64_t> hot_blocks_fetched_ = 0;
  std::mutex mutex_;  // Guards the next three members.
  // A direct-mapped cache of the blocks that were recently read from another node.
  std::vector<std::uint64_t> read_once_ = std::vector<std::uint64_t>(kRememberedReads);
  std::map<std::uint64_t, KeyBatches> hot_blocks_;  // By source incarnation.
  std::size_t hot_block_count_ = 0;
  PeriodicThread thread_;
};

}  // namespace tiffin::cluster

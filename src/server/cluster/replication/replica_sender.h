// The sending side of replication: copies or moves local values to other nodes. The sender chooses
// the receivers and sends them PullReplicas, and they read the bytes.
#pragma once

#include "server/cluster/common/time_budget.h"
#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

struct ReplicationTask {
  bool is_done() const { return gone || replicas.size() >= wanted; }

  std::string_view key;
  std::uint64_t version = 0;
  std::size_t wanted = 1;
  std::vector<std::uint64_t> replicas;  // The incarnations that count towards `wanted`.
  bool needs_disk = false;              // A replica counts only once it is durable.
  bool gone = false;                    // This node no longer has the value.
};

struct ReplicationOptions {
  bool evict = true;     // If false, only nodes with spare capacity accept a replica.
  bool atomic = false;   // Each receiver stores all of the values or none.
  bool is_move = false;  // The local replica will be deleted afterwards.
};

// Fails unless all tasks are done, with kStoreFull if only space was lacking. Two replicas share a
// host only if every host already has one. The keys must be distinct.
Status send_replicas(const ClusterContext& context, const View& view, const Scope& scope,
                     std::span<ReplicationTask> tasks, const ReplicationOptions& options,
                     TimeBudget& budget);

struct MoveResult {
  std::uint64_t objects = 0;
  std::uint64_t bytes = 0;
  Status failure;  // Why some values were not moved.
};

enum class MoveMode : std::uint8_t {
  kIfSpareCapacity,  // Only to nodes with spare capacity.
  kEvict,
  // The local replica is about to be lost, so one other is enough and leases are ignored.
  kShutdown,
};

// Ensures that other nodes have enough replicas, and then deletes the local one. A value that is on
// this node's disk, or queued for it, must first be durable on theirs. Adds to `moved`.
void move_out(const ClusterContext& context, const wire::Keys& keys, MoveMode mode,
              TimeBudget& budget, MoveResult& moved);

}  // namespace tiffin::cluster

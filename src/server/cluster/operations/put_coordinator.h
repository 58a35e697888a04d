// Commits a put in a cluster. The bytes stay on this node.
//
// A put of named keys has four steps:
// 1. Claim the keys at both directory nodes, and query every node that may have them. Of two
//    concurrent writers at least one sees the other, and retries if they conflict.
// 2. Log the write for the offline nodes, and commit it locally with a version above all those
//    seen.
// 3. Replicate the values.
// 4. Delete the older versions on all nodes.
// Blocks are immutable, so they are just committed, published and replicated.
#pragma once

#include "server/cluster/common/time_budget.h"
#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

// A reservation that has been filled.
struct PendingPut {
  std::string ns;
  KeyKind kind = KeyKind::kNamed;
  std::vector<Slot> slots;
  wire::PinSetting pin;
  bool overwrite = false;
  bool atomic = false;
  bool wait_for_space = false;
  std::uint8_t replicas = 1;
};

struct PutHooks {
  std::function<void(std::span<const Digest>)> on_stored;
  // Called if the values were stored, but replicas may be missing or older versions may remain.
  std::function<void()> on_unfinished;
};

// Commits or aborts the reservation. The caller must wake the event loop after it has replied.
Result<wire::Outcomes> commit(const ClusterContext& context, const PendingPut& put,
                              const PutHooks& hooks, TimeBudget& budget);

}  // namespace tiffin::cluster

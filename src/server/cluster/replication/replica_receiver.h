// The receiving side of replication, which replicated puts, spills, repairs and drains all use. It
// reserves space, claims named keys in the directory, reads the bytes from the sender, and commits.
#pragma once

#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

Result<wire::Outcomes> receive_replicas(const ClusterContext& context, const PullReplicas& request,
                                        const ProgressCallback& report_progress);

// Whether `bytes` fit without causing an eviction, or another spill soon.
bool has_spare_capacity(LockedStore& locked_store, std::uint64_t bytes)
    TIFFIN_REQUIRES(store_mutex);

}  // namespace tiffin::cluster

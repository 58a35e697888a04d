// Serves FindBlocks and LeaseBlocks, by converting their packed lists for the general operations.
#pragma once

#include "protocol/wire/block_messages.h"
#include "server/cluster/operations/cluster_leases.h"
#include "server/cluster/operations/locator.h"

namespace tiffin::cluster {

// Hot blocks are tracked only for a client that `shares_memory`, as no other gains from a copy.
Result<wire::BlockLocations> find_blocks(const ClusterContext& context, Locator& locator,
                                         const wire::FindBlocks& request, bool shares_memory,
                                         const Time& deadline);

// Adds the blocks to the open lease `id`.
Result<wire::BlockLocations> lease_blocks(const ClusterContext& context, Locator& locator,
                                          ClusterLeases& leases, LeaseId id,
                                          const wire::LeaseBlocks& request, bool shares_memory,
                                          const Time& deadline);

}  // namespace tiffin::cluster

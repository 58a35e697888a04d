// Removal, pinning and invalidation across the cluster. Each needs a reply from every node that may
// have a replica.
#pragma once

#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

void register_mutation_handlers(const ClusterContext& context);

Result<wire::Outcomes> remove(const ClusterContext& context, const wire::Remove& request,
                              const Time& deadline);
Result<wire::Outcomes> set_pin(const ClusterContext& context, const wire::SetPin& request,
                               const Time& deadline);
// Returns the number of replicas that were removed.
Result<wire::NumberReply> invalidate(const ClusterContext& context,
                                     const wire::Namespaces& namespaces, const Time& deadline);

}  // namespace tiffin::cluster

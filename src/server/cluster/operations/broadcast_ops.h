// The operations that involve every member: listing keys, flushing, and describing the nodes.
#pragma once

#include "server/cluster/common/time_budget.h"
#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

void register_broadcast_handlers(const ClusterContext& context);

// Returns one page of one member's keys.
Result<wire::Listing> list(const ClusterContext& context, const wire::List& request,
                           const Time& deadline);
Result<wire::NumberReply> flush(const ClusterContext& context, const wire::Flush& request,
                                TimeBudget& budget);
Result<wire::NamespaceList> list_namespaces(const ClusterContext& context, std::string_view root,
                                            const Time& deadline);
wire::NodeList list_nodes(const ClusterContext& context, const Time& deadline);

// Fills in only the object and byte counts.
NodeInfo usage_of(store::Store& store);
std::string health_of(const ClusterContext& context) TIFFIN_REQUIRES(store_mutex);

}  // namespace tiffin::cluster

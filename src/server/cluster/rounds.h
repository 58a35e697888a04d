// The operations that involve every member: listing keys, flushing, and describing the nodes.
#pragma once

#include "server/cluster/budget.h"
#include "server/cluster/site.h"

namespace tiffin::cluster {

// Registers the handlers for this node's part in these operations.
void serve_rounds(const Site& site);

// Returns one page of one member's keys.
Result<wire::Listing> list(const Site& site, const wire::List& request, const Time& until);
Result<wire::Number> flush(const Site& site, Budget& budget);
wire::NodeList list_nodes(const Site& site, const Time& until);

// Fills in only the object and byte counts.
NodeInfo fill_of(store::Store& store);
std::string health_of(const Site& site) TIFFIN_REQUIRES(store_mutex);

}  // namespace tiffin::cluster

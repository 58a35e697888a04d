// The calls that go round all members.
#pragma once

#include "server/cluster/budget.h"
#include "server/cluster/site.h"

namespace tiffin::cluster {

// Answers for this node's part in them.
void serve_rounds(const Site& site);

// One part of one member's keys.
Result<wire::Listing> list(const Site& site, const wire::List& request, const Time& until);
Result<wire::Number> flush(const Site& site, Budget& budget);
wire::NodeList list_nodes(const Site& site, const Time& until);

// Gives the figures only.
NodeInfo fill_of(store::Store& store);
std::string health_of(const Site& site) TIFFIN_REQUIRES(store_mutex);

}  // namespace tiffin::cluster

// Removal, pinning and invalidation across the cluster. Each needs a reply from every node that may
// have a replica.
#pragma once

#include "server/cluster/site.h"

namespace tiffin::cluster {

// Registers the handlers for this node's part in these operations.
void serve_changes(const Site& site);

Result<wire::Outcomes> remove(const Site& site, const wire::Remove& request, const Time& until);
Result<wire::Outcomes> set_pin(const Site& site, const wire::SetPin& request, const Time& until);
// Returns the number of replicas that were removed.
Result<wire::Number> invalidate(const Site& site, std::string_view space, const Time& until);

}  // namespace tiffin::cluster

// The calls that change keys wherever they are. Each needs every holder's answer.
#pragma once

#include "server/cluster/site.h"

namespace tiffin::cluster {

// Answers for this node's part in them.
void serve_changes(const Site& site);

Result<wire::Outcomes> remove(const Site& site, const wire::Remove& request, const Time& until);
Result<wire::Outcomes> set_pin(const Site& site, const wire::SetPin& request, const Time& until);
// Counts each copy.
Result<wire::Number> invalidate(const Site& site, std::string_view space, const Time& until);

}  // namespace tiffin::cluster

// Decides which requests a tenant may make. Anything that is not listed here is refused, so a new
// request is closed to tenants until it is added.
#pragma once

#include "protocol/transport/connection.h"

namespace tiffin::node {

// For a request of a session.
Status authorize(const transport::Grant& grant, const wire::Frame& frame);
// For a request on a connection that transfers values.
Status authorize(const transport::Grant& grant, const transport::Message& message);

}  // namespace tiffin::node

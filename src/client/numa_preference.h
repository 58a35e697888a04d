#pragma once

#include "client/call.h"
#include "util/numa_node.h"

namespace tiffin::client {

// The NUMA node on which the call's values should lie, so that its copies stay within one socket.
// The node treats it as a hint. It makes no system call on x86-64.
NumaNodeId preferred_numa_node(const Call& call);

}  // namespace tiffin::client

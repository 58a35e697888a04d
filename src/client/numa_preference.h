// Chooses the NUMA node that a call prefers for its values.
#pragma once

#include "client/call.h"
#include "util/numa_node.h"

namespace tiffin::client {

// Returns the NUMA node that keeps the call's copies within one socket. The Tiffin node treats it
// as a hint. This makes no system call on x86-64.
NumaNodeId preferred_numa_node(const Call& call);

}  // namespace tiffin::client

// The lease operations that reads and the KV layer share.
#pragma once

#include <chrono>

#include "client/call.h"

namespace tiffin::client {

Status check_lease_ttl(std::chrono::milliseconds ttl);

// The keys must be valid. The node counts a hit or a miss for each.
Result<Lease> acquire_lease(const Call& call, Keys keys, std::chrono::milliseconds ttl);

// Ends the lease for these keys, without waiting for the node.
void end_lease_for(const Call& call, LeaseId lease, Keys keys);

// Counts a read that had no lease. Under a lease, which was already counted, it ends the lease for
// `keys_read` instead.
void finish_read(const Call& call, LeaseId lease, Keys keys_read, const shm::ReadCounters& counts);

}  // namespace tiffin::client

// The parts of leases that reads and the KV layer share.
#pragma once

#include <chrono>

#include "client/call.h"

namespace tiffin::client {

// The keys are valid. The node counts a hit or a miss for each.
Result<Lease> take_lease(const Call& call, Keys keys, std::chrono::milliseconds ttl);

// Ends the lease for these keys, without waiting for the node.
void end_lease_for(const Call& call, LeaseId lease, Keys keys);

// Counts a read, unless it was under a lease: that counted already, and now ends for `keys_read`.
void finish_read(const Call& call, LeaseId lease, Keys keys_read, const index::Tally& counts);

}  // namespace tiffin::client

// The receiving side of replication, which replicated puts, spills, repairs and drains all use. It
// reserves space, claims named keys in the directory, reads the bytes from the sender, and commits.
#pragma once

#include "server/cluster/site.h"

namespace tiffin::cluster {

Result<wire::Outcomes> take_in(const Site& site, const Pull& request, const Report& report);

// Whether `bytes` fit without causing an eviction, or another spill soon.
bool has_room_to_spare(LockedStore& desk, std::uint64_t bytes) TIFFIN_REQUIRES(store_mutex);

}  // namespace tiffin::cluster

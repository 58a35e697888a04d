// Leases the blocks of a prefix, and records on which nodes they were leased.
#pragma once

#include "client/call.h"
#include "kv/locations.h"

namespace tiffin::kv {

// Leases `objects`, which are needed to resume after `tokens` of the prompt. A cluster tries the
// nodes in `hints` first, and looks up only the objects that those do not have.
Result<LeasedPrefix> lease_prefix(const client::Call& call, const PrefixHashes& hashes,
                                  std::uint64_t tokens, std::span<const ObjectId> objects,
                                  const Locations& hints, std::chrono::milliseconds ttl);

}  // namespace tiffin::kv

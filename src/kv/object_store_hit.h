// Decides how far a hit extends into the object store, and starts loading that part.
#pragma once

#include <functional>

#include "kv/presence_cache.h"

namespace tiffin::kv {

using BlockFilter = std::function<bool(std::size_t group, std::uint64_t block)>;

Status check_prefill_rate(double tokens_per_second);

// `hit` is the longest hit for which `is_present` holds, which asks `presence`. If
// that needs the object store, this shortens it until the node expects the load to be faster than a
// prefill at `prefill_rate`. Returns the hit's end, beyond which `presence` then ignores that tier.
Result<std::uint64_t> start_object_store_hit(const client::Call& call, const Layout& layout,
                                             PresenceCache& presence, Bounds hit,
                                             double prefill_rate, const BlockFilter& is_present);

}  // namespace tiffin::kv

// Replays a trace to compute the hits of a cache of a given capacity. Only a request's leading run
// of cached blocks counts.
#pragma once

#include <cstdint>

#include "server/trace/trace.h"
#include "storage/eviction/policy.h"

namespace tiffin::trace {

// Uses the store's own index, allocator and eviction, with tokens in place of payloads.
Result<std::uint64_t> replay(const Trace& trace, std::uint64_t capacity,
                             const eviction::PolicyFactory& make_policy);

// Belady's policy evicts the block that is needed furthest ahead. No policy beats it on blocks of
// one size.
std::uint64_t replay_belady(const Trace& trace, std::uint64_t capacity);

}  // namespace tiffin::trace

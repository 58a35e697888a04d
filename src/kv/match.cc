// Implements match() and lease(), which find the longest stored prefix of a prompt.
#include <algorithm>

#include "client/leases.h"
#include "kv/object_store_hit.h"
#include "kv/prefix_lease.h"

namespace tiffin::kv {
namespace {

using client::Call;
using client::Operation;

Result<std::uint64_t> stored_prefix(const Call& call, PresenceCache& presence, const Layout& layout,
                                    Bounds bounds, const Range& range) {
  TIFFIN_TRY(check_prefill_rate(range.prefill_rate));
  if (range.object_store == ObjectStoreUse::kSkip) presence.use_object_store_until(0);
  const auto has = [&](std::size_t group, std::uint64_t block) {
    return presence.has(group, block);
  };
  const std::uint64_t end = longest_hit(layout, bounds, has);
  TIFFIN_TRY(presence.status());
  return start_object_store_hit(call, layout, presence, {bounds.start, end}, range.prefill_rate,
                                has);
}

std::vector<Move> needed_moves(const PrefixHashes& hashes, Bounds bounds) {
  std::vector<Move> moves;
  for (std::size_t group = 0; group < hashes.layout().groups().size(); ++group) {
    const BlockRange needed = needed_blocks(hashes.layout().groups()[group], bounds);
    for (std::uint64_t block = needed.first; block < needed.end; ++block) {
      moves.push_back(hashes.move(group, block, kNoPage));
    }
  }
  sort_by_tokens(hashes.layout(), moves);
  return moves;
}

void describe_hit(const shm::ReadCounters& counts, LeasedPrefix& prefix) {
  shm::ReadTotals totals;
  counts.for_each(
      [&](shm::LookupResult result, const shm::ReadAmount& amount) { totals[result] = amount; });
  for (std::size_t tier = 0; tier < prefix.tokens_by_tier.size(); ++tier)
    prefix.tokens_by_tier[tier] = totals.by_result[tier].tokens;
  if (totals.misses().tokens == 0) return;
  // Blocks that were stored once come before those that never were.
  using enum shm::LookupResult;
  prefix.miss_reason = "absent";
  for (const auto& [result, name] :
       {std::pair{kEvicted, "evicted"}, {kRemoved, "removed"}, {kLost, "lost"}}) {
    if (totals[result].tokens != 0) prefix.miss_reason = name;
  }
}

Result<LeasedPrefix> lease_longest(const Call& call, const Prompt& prompt, Bounds requested,
                                   const Range& range, std::chrono::milliseconds ttl) {
  TIFFIN_TRY(client::check_lease_ttl(ttl));
  // A block may be evicted between the lookup and the lease. The remaining shorter prefix can need
  // different blocks, so the lookup is repeated. The last attempt leases an empty range.
  constexpr unsigned kAttempts = 4;
  for (unsigned attempt = 1;; ++attempt) {
    const Bounds bounds{requested.start, attempt < kAttempts ? requested.stop : requested.start};
    // The lease itself confirms the directory's records, so the first lookup need not.
    PresenceCache presence(call, prompt.chains(), bounds, {.verify = attempt > 1});
    TIFFIN_LET(end, stored_prefix(call, presence, prompt.layout(), bounds, range));
    if (end < range.min_tokens) return LeasedPrefix{requested.start};
    const std::vector<ObjectId> arriving = presence.object_store_ids({requested.start, end});
    if (!arriving.empty() && range.object_store == ObjectStoreUse::kPrefetch)
      return LeasedPrefix{.tokens = requested.start, .pending_tokens = end};
    std::vector<ObjectId> objects =
        presence.ids(needed_moves(prompt.chains(), {requested.start, end}));
    std::erase_if(objects,
                  [&](const ObjectId& id) { return std::ranges::binary_search(arriving, id); });
    // No read-ahead is requested here, because the node starts one for a lease.
    TIFFIN_LET(leased,
               lease_prefix(call, prompt.chains(), end, objects, presence.locations(end), ttl));
    if (std::ranges::count(leased.lease.held(), false) > 0) continue;
    shm::ReadCounters counts;
    presence.count(requested, end, end, counts);
    for (const auto& [chain, block] : arriving) {
      counts.add_key(shm::LookupResult::kObjectStore,
                     layer_bytes(prompt.layout().groups()[chain.group]) * chain.layers.size());
    }
    call.count_reads(counts);
    describe_hit(counts, leased);
    return std::move(leased);
  }
}

}  // namespace

Result<std::uint64_t> match(const Client& client, const Prompt& prompt, const Range& range,
                            const CallOptions& call) {
  TIFFIN_LET(bounds, bounds_of(prompt, range));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(active_call, Call::begin(scoped, call));
  PresenceCache presence(active_call, prompt.chains(), bounds, {.verify = true});
  TIFFIN_LET(end,
             active_call.finish(Operation::kMatch, stored_prefix(active_call, presence,
                                                                 prompt.layout(), bounds, range)));
  if (!active_call.session().reads_disk_directly()) presence.read_ahead({bounds.start, end});
  return end;
}

Result<LeasedPrefix> lease(const Client& client, const Prompt& prompt,
                           std::chrono::milliseconds ttl, const Range& range,
                           const CallOptions& call) {
  TIFFIN_LET(requested, bounds_of(prompt, range));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(active_call, Call::begin(scoped, call));
  return active_call.finish(Operation::kLease,
                            lease_longest(active_call, prompt, requested, range, ttl));
}

}  // namespace tiffin::kv

#include <algorithm>

#include "client/leasing.h"
#include "kv/census.h"

namespace tiffin::kv {
namespace {

using client::Call;
using client::Operation;

Result<std::uint64_t> stored_prefix(Census& census, const Layout& layout, Bounds bounds) {
  const std::uint64_t end =
      longest_hit(layout, bounds,
                  [&](std::size_t group, std::uint64_t block) { return census.has(group, block); });
  TIFFIN_TRY(census.status());
  return end;
}

std::vector<Move> needed_moves(const Chains& chains, Bounds bounds) {
  std::vector<Move> moves;
  for (std::size_t group = 0; group < chains.layout().groups().size(); ++group) {
    const Blocks needed = needed_blocks(chains.layout().groups()[group], bounds);
    for (std::uint64_t block = needed.first; block < needed.end; ++block) {
      moves.push_back(chains.move(group, block, kNoPage));
    }
  }
  sort_by_tokens(chains.layout(), moves);
  return moves;
}

Result<LeasedPrefix> lease_prefix(const Call& call, const Prompt& prompt, Bounds asked,
                                  std::chrono::milliseconds ttl) {
  // A block may be evicted between the look and the lease. The shorter prefix that is left can
  // need other blocks, so it is looked for anew.
  constexpr unsigned kAttempts = 4;
  for (unsigned attempt = 1;; ++attempt) {
    Census census(call, prompt.chains());
    const Bounds bounds{asked.start, attempt < kAttempts ? asked.stop : asked.start};
    TIFFIN_LET(end, stored_prefix(census, prompt.layout(), bounds));
    const std::vector<Digest> keys = census.keys(needed_moves(prompt.chains(), {asked.start, end}));
    // The node reads ahead for a lease by itself.
    TIFFIN_LET(lease, client::take_lease(call, as_keys(keys), ttl));
    if (std::ranges::count(lease.held(), false) > 0) continue;
    index::Tally counts;
    census.count(asked, end, end, counts);
    call.connection().count_reads(counts);
    return LeasedPrefix{end, std::move(lease)};
  }
}

}  // namespace

Result<std::uint64_t> match(const Client& client, const Prompt& prompt, const Range& range,
                            const CallOptions& call) {
  TIFFIN_LET(bounds, bounds_of(prompt, range));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, Call::begin(scoped, call));
  Census census(begun, prompt.chains());
  TIFFIN_LET(end, begun.finish(Operation::kMatch, stored_prefix(census, prompt.layout(), bounds)));
  if (!begun.connection().reads_disk_directly()) census.read_ahead({bounds.start, end});
  return end;
}

Result<LeasedPrefix> lease(const Client& client, const Prompt& prompt,
                           std::chrono::milliseconds ttl, const Range& range,
                           const CallOptions& call) {
  TIFFIN_LET(asked, bounds_of(prompt, range));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, Call::begin(scoped, call));
  return begun.finish(Operation::kLease, lease_prefix(begun, prompt, asked, ttl));
}

}  // namespace tiffin::kv

#include <algorithm>

#include "client/fetch.h"
#include "client/leasing.h"
#include "kv/block_list.h"

namespace tiffin::kv {
namespace {

using client::Call;

Result<std::vector<Strand>> all_strands(const Prompt& prompt) {
  std::vector<Strand> strands;
  std::uint64_t blocks = 0;
  for (std::size_t number = 0; number < prompt.layout().groups().size(); ++number) {
    const Group& group = prompt.layout().groups()[number];
    for (std::uint32_t shard = 0; shard < group.shards; ++shard) strands.push_back({number, shard});
    blocks += prompt.tokens() / group.block_tokens * group.shards;
  }
  if (blocks > kMaxBatchKeys) {
    return invalid(
        "the prompt has {} blocks over all groups and shards, and the limit is {}; use "
        "larger blocks",
        blocks, kMaxBatchKeys);
  }
  return strands;
}

std::uint64_t aligned_length(const Prompt& prompt) {
  return prompt.tokens() - (prompt.tokens() % prompt.layout().alignment());
}

Result<BlockList::Prefix> stored_prefix(const Call& call, const BlockList& blocks,
                                        bool read_ahead) {
  client::Lookup lookup(call, client::Lookup::Mode::kPeek);
  TIFFIN_TRY(lookup.run(blocks.keys()));
  const BlockList::Prefix prefix =
      blocks.longest_prefix([&](std::size_t at) { return static_cast<bool>(lookup[at]); });
  if (read_ahead) client::read_ahead(call, lookup, prefix.blocks);
  return prefix;
}

}  // namespace

Result<std::uint64_t> match(const Client& client, const Prompt& prompt, const CallOptions& call) {
  TIFFIN_LET(strands, all_strands(prompt));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, Call::begin(scoped, call));
  const BlockList blocks(prompt, std::move(strands), 0, aligned_length(prompt));
  TIFFIN_LET(prefix, stored_prefix(begun, blocks, true));
  return prefix.end_token;
}

Result<LeasedPrefix> lease(const Client& client, const Prompt& prompt,
                           std::chrono::milliseconds ttl, const CallOptions& call) {
  TIFFIN_LET(strands, all_strands(prompt));
  const Client scoped = client.with_kind(KeyKind::kBlock);
  TIFFIN_LET(begun, Call::begin(scoped, call));
  const BlockList blocks(prompt, std::move(strands), 0, aligned_length(prompt));
  // The node reads ahead for a lease by itself.
  TIFFIN_LET(seen, stored_prefix(begun, blocks, false));
  TIFFIN_LET(lease, client::take_lease(begun, blocks.keys().first(seen.blocks), ttl));
  begun.connection().reader().count({.misses = blocks.size() - seen.blocks});

  // Some may have been evicted between the look and the lease.
  const BlockList::Prefix held =
      blocks.longest_prefix([&](std::size_t at) { return at < seen.blocks && lease.held()[at]; });
  client::end_lease_for(begun, lease.id(),
                        blocks.keys().subspan(held.blocks, seen.blocks - held.blocks));
  return LeasedPrefix{held.end_token, std::move(lease)};
}

}  // namespace tiffin::kv

#include "kv/prefix_lease.h"

#include "client/block_lookups.h"
#include "client/leases.h"

namespace tiffin::kv {
namespace {

std::vector<Digest> keys_of(const PrefixHashes& hashes, std::span<const BlockId> blocks) {
  const Layout& layout = hashes.layout();
  std::vector<std::vector<std::optional<KeyMaker>>> key_makers;
  for (const Group& group : layout.groups()) key_makers.emplace_back(group.shards);
  std::vector<Digest> keys;
  keys.reserve(blocks.size());
  for (const auto& [group, shard, block] : blocks) {
    std::optional<KeyMaker>& make_key = key_makers[group][shard];
    if (!make_key) make_key.emplace(layout, group, shard);
    keys.push_back((*make_key)(hashes.block_hashes(group)[block]));
  }
  return keys;
}

client::BlockReplicas replicas_of(const Layout& layout, std::span<const BlockId> blocks,
                                  const Locations::State& locations) {
  std::vector<std::uint64_t> block_bytes;
  while (block_bytes.size() < layout.groups().size())
    block_bytes.push_back(layout.block_bytes(block_bytes.size()));
  client::BlockReplicas replicas{locations.nodes, std::vector<wire::BlockLocation>(blocks.size())};
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    if (const std::optional<std::uint32_t> node = locations.node_of(blocks[i]))
      replicas.items[i] = {block_bytes[blocks[i].group], *node};
  }
  return replicas;
}

}  // namespace

Result<LeasedPrefix> lease_prefix(const client::Call& call, const PrefixHashes& hashes,
                                  std::uint64_t tokens, std::span<const BlockId> blocks,
                                  const Locations& hints, std::chrono::milliseconds ttl) {
  const std::vector<Digest> keys = keys_of(hashes, blocks);
  if (!client::has_other_nodes(call.session())) {
    TIFFIN_LET(lease, client::acquire_lease(call, as_keys(keys), ttl));
    return LeasedPrefix{tokens, std::move(lease)};
  }
  client::BlockReplicas replicas = replicas_of(hashes.layout(), blocks, hints.state());
  TIFFIN_LET(lease, client::lease_blocks(call, keys, ttl, replicas));
  // The blocks of the client's own node are listed too, for the ranks on other hosts.
  LocationsBuilder leased;
  const std::vector<std::uint32_t> nodes = leased.add_nodes(replicas.nodes);
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    const wire::BlockLocation& item = replicas.items[i];
    if (item.size != 0) leased.add(blocks[i], nodes[item.node], item.is_hot != 0);
  }
  return LeasedPrefix{tokens, std::move(lease), leased.build(hashes, tokens)};
}

}  // namespace tiffin::kv

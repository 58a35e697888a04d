#include "kv/prefix_lease.h"

#include "client/block_lookups.h"
#include "client/leases.h"

namespace tiffin::kv {
namespace {

client::BlockReplicas replicas_of(const Layout& layout, std::span<const ObjectId> objects,
                                  const Locations::State& locations) {
  std::vector<std::uint64_t> bytes_per_layer;
  for (const Group& group : layout.groups()) bytes_per_layer.push_back(layer_bytes(group));
  client::BlockReplicas replicas{locations.nodes, std::vector<wire::BlockLocation>(objects.size())};
  for (std::size_t i = 0; i < objects.size(); ++i) {
    const ChainId& chain = objects[i].chain;
    if (const std::optional<std::uint32_t> node = locations.node_of(objects[i]))
      replicas.items[i] = {bytes_per_layer[chain.group] * chain.layers.size(), *node};
  }
  return replicas;
}

}  // namespace

Result<LeasedPrefix> lease_prefix(const client::Call& call, const PrefixHashes& hashes,
                                  std::uint64_t tokens, std::span<const ObjectId> objects,
                                  const Locations& hints, std::chrono::milliseconds ttl) {
  const std::vector<Digest> keys = keys_of(hashes, objects);
  LocationsBuilder leased;
  leased.copy_splits(hints.state());
  if (!client::has_other_nodes(call.session())) {
    TIFFIN_LET(lease, client::acquire_lease(call, as_keys(keys), ttl));
    return LeasedPrefix{tokens, std::move(lease), leased.build(hashes, tokens)};
  }
  client::BlockReplicas replicas = replicas_of(hashes.layout(), objects, hints.state());
  TIFFIN_LET(lease, client::lease_blocks(call, keys, ttl, replicas));
  // The objects of the client's own node are listed too, for the ranks on other hosts.
  const std::vector<std::uint32_t> nodes = leased.add_nodes(replicas.nodes);
  for (std::size_t i = 0; i < objects.size(); ++i) {
    const wire::BlockLocation& item = replicas.items[i];
    if (item.size != 0) leased.add(objects[i], nodes[item.node], item.is_hot != 0);
  }
  return LeasedPrefix{tokens, std::move(lease), leased.build(hashes, tokens)};
}

}  // namespace tiffin::kv

#include "server/cluster/operations/block_requests.h"

#include <algorithm>

#include "server/cluster/common/key_frames.h"

namespace tiffin::cluster {
namespace {

using wire::BlockLocation;

Result<wire::Keys> unpack_keys(const wire::BlockKeys& blocks) {
  TIFFIN_TRY(check_namespace(blocks.namespace_name));
  const std::size_t count = blocks.packed.size() / wire::kBlockKeyBytes;
  if (blocks.packed.size() % wire::kBlockKeyBytes != 0 || count > wire::kMaxBlockKeys) {
    return invalid("give up to {} block keys of {} bytes each", wire::kMaxBlockKeys,
                   wire::kBlockKeyBytes);
  }
  wire::Keys keys{{blocks.namespace_name, KeyKind::kBlock}, std::vector<std::string_view>(count)};
  for (std::size_t index = 0; index < count; ++index)
    keys.keys[index] = blocks.packed.substr(index * wire::kBlockKeyBytes, wire::kBlockKeyBytes);
  return keys;
}

void mark_hot_blocks(Locator& locator, const wire::Keys& keys, bool is_read,
                     std::span<BlockLocation> items) {
  KeyIndices remote = all_indices(items.size());
  std::erase_if(
      remote, [&](std::size_t index) { return items[index].size == 0 || items[index].node == 0; });
  const std::vector<bool> is_hot =
      locator.hot_blocks(digests_of(keys.scope, keys_at(keys, remote).keys), is_read);
  for (std::size_t i = 0; i < remote.size(); ++i) items[remote[i]].is_hot = is_hot[i] ? 1 : 0;
}

void add_lookup_results(const ClusterContext& context, const wire::Keys& keys,
                        std::span<BlockLocation> items) {
  for (std::size_t index = 0; index < items.size();) {
    const StoreLock lock(context.locked_store);
    for (const std::size_t end = std::min(index + kKeysPerLock, items.size()); index < end;
         ++index) {
      items[index].lookup_result = static_cast<std::uint16_t>(
          context.objects().lookup_result_of(keys.scope, keys.keys[index]));
    }
  }
}

Result<ClusterLeases::Replicas> unpack_hints(const View& view, const wire::BlockLocations& hints,
                                             std::size_t count) {
  const auto items = wire::unpack<BlockLocation>(hints.packed);
  if (!items || items->size() != count) return invalid("give one location for each block");
  const std::vector<std::optional<NodeIndex>> members = members_at(view, hints.nodes);
  ClusterLeases::Replicas replicas(count);
  for (std::size_t index = 0; index < count; ++index) {
    const BlockLocation& item = (*items)[index];
    if (const auto member = item.node < members.size() ? members[item.node] : std::nullopt)
      replicas[index] = {view.members[*member].incarnation, item.size};
  }
  return replicas;
}

}  // namespace

Result<wire::BlockLocations> find_blocks(const ClusterContext& context, Locator& locator,
                                         const wire::FindBlocks& request, bool shares_memory,
                                         const Time& deadline) {
  TIFFIN_LET(keys, unpack_keys(request.blocks));
  const wire::Find find{std::move(keys), request.verify};
  TIFFIN_LET(found, locator.find(find, deadline));
  std::vector<bool> is_healthy;
  for (const std::string& address : found.nodes)
    is_healthy.push_back(context.peers.connections().health(address) ==
                         transport::Health::kHealthy);
  std::vector<BlockLocation> items(found.items.size());
  for (std::size_t index = 0; index < items.size(); ++index) {
    const auto& [size, replicas] = found.items[index];
    if (replicas.empty()) continue;
    const auto healthy =
        std::ranges::find_if(replicas, [&](std::uint16_t node) { return is_healthy[node]; });
    items[index] = {size, healthy != replicas.end() ? *healthy : replicas[0]};
  }
  if (shares_memory) {
    mark_hot_blocks(locator, find.keys, request.is_read, items);
  } else {
    add_lookup_results(context, find.keys, items);
  }
  return wire::BlockLocations{std::move(found.nodes),
                              std::string(wire::pack<BlockLocation>(items))};
}

Result<wire::BlockLocations> lease_blocks(const ClusterContext& context, Locator& locator,
                                          ClusterLeases& leases, LeaseId id,
                                          const wire::LeaseBlocks& request, bool shares_memory,
                                          const Time& deadline) {
  TIFFIN_LET(keys, unpack_keys(request.blocks));
  const wire::Lease lease{std::move(keys), request.origin, request.ttl_ms, request.read_ahead};
  TIFFIN_LET(hints, unpack_hints(*context.peers.view(), request.hints, lease.keys.keys.size()));
  TIFFIN_LET(leased, leases.acquire(id, lease, hints, deadline));

  const ViewPtr view = context.peers.view();
  wire::BlockLocations reply{{view->self_member().address}, {}, id};
  std::map<NodeIndex, std::uint32_t> numbers{{view->self, 0}};
  std::vector<BlockLocation> items(leased.size());
  for (std::size_t index = 0; index < items.size(); ++index) {
    const std::optional<NodeIndex> member = view->index_of(leased[index].node);
    if (leased[index].size == 0 || !member) continue;
    const auto [known, is_new] =
        numbers.try_emplace(*member, static_cast<std::uint32_t>(numbers.size()));
    if (is_new) reply.nodes.push_back(view->members[*member].address);
    items[index] = {leased[index].size, known->second};
  }
  if (shares_memory) mark_hot_blocks(locator, lease.keys, true, items);
  reply.packed = wire::pack<BlockLocation>(items);
  return reply;
}

}  // namespace tiffin::cluster

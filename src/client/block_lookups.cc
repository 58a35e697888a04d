#include "client/block_lookups.h"

#include <algorithm>

#include "client/leases.h"
#include "client/lookup.h"

namespace tiffin::client {
namespace {

// Returns the items of the request that starts at item `first`.
template <class T>
std::span<const T> request_part(std::span<const T> items, std::size_t first) {
  return items.subspan(first, std::min(wire::kMaxBlockKeys, items.size() - first));
}

Status append_reply(const Call& call, wire::BlockLocations reply, std::size_t keys,
                    BlockReplicas& replicas) {
  const auto items = wire::unpack<wire::BlockLocation>(reply.packed);
  if (!items || items->size() != keys || reply.nodes.empty()) return Channel::malformed_reply();
  const std::vector<std::uint32_t> numbers =
      merge_reply_nodes(call.session(), std::move(reply.nodes), replicas.nodes);
  if (replicas.nodes.size() > wire::kMaxListItems) return Channel::malformed_reply();
  for (wire::BlockLocation item : *items) {
    if (item.node >= numbers.size()) return Channel::malformed_reply();
    item.node = numbers[item.node];
    item.lookup_result = static_cast<std::uint16_t>(checked_result(
        call.session().is_local() ? std::nullopt : std::optional<unsigned>(item.lookup_result),
        item.size != 0));
    replicas.items.push_back(item);
  }
  return {};
}

}  // namespace

bool has_other_nodes(const Session& session) {
  return session.is_clustered() &&
         (!session.is_local() || session.table().header().sole_member_epoch.get() == 0);
}

Result<BlockReplicas> find_blocks(const Call& call, std::span<const BlockKey> keys,
                                  FindOptions options) {
  BlockReplicas found;
  found.items.reserve(keys.size());
  for (std::size_t first = 0; first < keys.size(); first += wire::kMaxBlockKeys) {
    const std::span<const BlockKey> part = request_part(keys, first);
    TIFFIN_LET(
        reply,
        call.send_request(wire::FindBlocks{
            {call.scope().namespace_name, wire::pack(part)}, options.verify, options.is_read}));
    TIFFIN_TRY(append_reply(call, std::move(reply), part.size(), found));
  }
  return found;
}

Result<Lease> lease_blocks(const Call& call, std::span<const BlockKey> keys,
                           std::chrono::milliseconds ttl, BlockReplicas& replicas) {
  TIFFIN_TRY(check_lease_ttl(ttl));
  const BlockReplicas hints = std::exchange(replicas, {});
  CancelGuard cancel_guard(call.session());
  LeaseId id = LeaseId::kNone;
  for (std::size_t first = 0; first < keys.size(); first += wire::kMaxBlockKeys) {
    const std::span<const BlockKey> part = request_part(keys, first);
    const std::string_view part_hints = wire::pack(request_part(std::span(hints.items), first));
    TIFFIN_LET(reply,
               call.send_request(wire::LeaseBlocks{{call.scope().namespace_name, wire::pack(part)},
                                                   {hints.nodes, std::string(part_hints)},
                                                   cancel_guard.id(),
                                                   static_cast<std::uint64_t>(ttl.count()),
                                                   !call.session().reads_disk_directly()}));
    id = reply.lease;
    TIFFIN_TRY(append_reply(call, std::move(reply), part.size(), replicas));
  }
  std::vector<bool> held;
  for (const wire::BlockLocation& item : replicas.items) held.push_back(item.size != 0);
  cancel_guard.dismiss();
  return Lease(call.shared_session(), cancel_guard.id(), id, std::move(held));
}

}  // namespace tiffin::client

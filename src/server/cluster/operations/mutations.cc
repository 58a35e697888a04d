#include "server/cluster/operations/mutations.h"

#include <algorithm>

#include "server/cluster/directory/location_query.h"
#include "util/random.h"

namespace tiffin::cluster {
namespace {

constexpr std::chrono::seconds kMaxFreezeTime{10};

Result<wire::Outcomes> set_pin_locally(const ClusterContext& context,
                                       const SetReplicaPin& request) {
  const StoreLock lock(context.locked_store);
  if (context.local_replicas.refuses(request.pin.pin)) return stopping_error();
  wire::Outcomes reply;
  for (const std::string_view key : request.keys.keys) {
    const bool found = context.store().set_pin(request.keys.scope, key, pin_request(request.pin));
    reply.outcomes.push_back(found ? Outcome::kYes : Outcome::kNo);
  }
  context.locked_store.wakeup().notify();
  return reply;
}

Result<wire::NumberReply> invalidate_locally(const ClusterContext& context,
                                             const InvalidateNamespace& request) {
  TIFFIN_TRY(request.namespaces.check());
  StoreLock lock(context.locked_store);
  TIFFIN_TRY(context.peers.require_same_view(request.envelope));
  if (request.freeze_ms > 0) {
    const std::string& url = context.locked_store.object_store_url();
    if (!url.empty() && url != request.object_store) {
      return invalid(
          "the blocks could return from {}, which only other nodes use; give every member the same "
          "--object-store",
          url);
    }
    const auto time =
        std::min<Clock::duration>(std::chrono::milliseconds(request.freeze_ms), 2 * kMaxFreezeTime);
    context.locked_store.freeze(request.id, request.namespaces, Clock::now() + time);
    return wire::NumberReply{context.local_replicas.next_version(0)};
  }
  context.local_replicas.next_version(request.highest_version);
  const wire::NumberReply count{context.store().invalidate(request.namespaces)};
  context.local_replicas.missed_invalidations.erase(request.namespaces);
  context.locked_store.unfreeze(request.id);
  context.locked_store.wakeup().notify();
  TIFFIN_TRY(context.locked_store.wait_for_erasures(Clock::now() + kDiskTimeout));
  return count;
}

Status set_pin_on_replicas(const ClusterContext& context, const View& view,
                           const wire::SetPin& request, const LocationQuery& query,
                           const Time& deadline) {
  KeysByNode by_node;
  for (std::size_t index = 0; index < request.keys.keys.size(); ++index) {
    for (const LocationQuery::Replica& replica : query[index].replicas)
      by_node[replica.node_index].push_back(index);
  }
  return fan_out(by_node, [&](NodeIndex replica, const KeyIndices& indices) -> Status {
    TIFFIN_TRY(context.peers.call(
        view, replica, SetReplicaPin{.keys = keys_at(request.keys, indices), .pin = request.pin},
        {deadline}));
    return {};
  });
}

}  // namespace

void register_mutation_handlers(const ClusterContext& context) {
  context.peers.register_handler<SetReplicaPin>(
      [context](const SetReplicaPin& request) { return set_pin_locally(context, request); });
  context.peers.register_handler<InvalidateNamespace>(
      [context](const InvalidateNamespace& request) {
        return invalidate_locally(context, request);
      });
}

Result<wire::Outcomes> remove(const ClusterContext& context, const wire::Remove& request,
                              const Time& deadline) {
  const wire::Keys& keys = request.keys;
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  std::vector<Outcome> outcomes(digests.size(), Outcome::kNo);
  std::vector<bool> may_be_removed(digests.size());
  TIFFIN_TRY(context.peers.retry_until(deadline, [&](const View& view) -> Status {
    TIFFIN_TRY(context.prepare_to_write(view, keys.scope));
    const LocationQuery::Options options{.depth = LocationQuery::Depth::kAllReplicas,
                                         .writing = keys.scope.kind == KeyKind::kNamed};
    LocationQuery query(context.peers, view, keys, digests, options, deadline);
    TIFFIN_TRY(query.run());
    KeyIndices indices;
    std::vector<std::uint64_t> version_limits;
    std::unordered_set<Digest, Digest::Hash> seen;
    std::vector<LoggedWrite> removals;
    for (std::size_t index = 0; index < digests.size(); ++index) {
      const LocationQuery::KeyLocations& found = query[index];
      version_limits.push_back(found.highest_version + 1);
      if (!request.force && std::ranges::any_of(found.replicas, &ReplicaStatReply::Item::leased)) {
        outcomes[index] = Outcome::kLeased;
        continue;
      }
      removals.push_back({.digest = digests[index].low, .replaces = true});
      if ((!found.replicas.empty() || found.pending) && seen.insert(digests[index]).second)
        indices.push_back(index);
    }
    if (options.writing) TIFFIN_TRY(context.missed_writes.log_writes(view, removals));
    const Status deleted = query.delete_older(indices, version_limits, request.force, outcomes);
    // The key had a value even if this attempt deleted none: the reply to the deletion may have
    // been lost, or an overwrite may have deleted the value first.
    for (const std::size_t index : indices) {
      const bool is_overwritten = query[index].highest_version >= version_limits[index];
      if (!query[index].replicas.empty() && (!deleted.ok() || is_overwritten))
        may_be_removed[index] = true;
    }
    return deleted;
  }));
  for (std::size_t index = 0; index < digests.size(); ++index) {
    if (may_be_removed[index]) outcomes[index] = std::max(outcomes[index], Outcome::kYes);
  }
  return wire::Outcomes{outcomes};
}

// A replica that was being created gets the old pin, so the replicas are checked again afterwards.
Result<wire::Outcomes> set_pin(const ClusterContext& context, const wire::SetPin& request,
                               const Time& deadline) {
  const wire::Keys& keys = request.keys;
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  const auto has_old_pin = [&](const LocationQuery::Replica& replica) {
    if (request.pin.keeps_stronger && replica.pin == Pin::kHard) return false;
    return replica.moving_out || (replica.pin == Pin::kHard) != (request.pin.pin == Pin::kHard);
  };
  wire::Outcomes reply;
  TIFFIN_TRY(context.peers.retry_until(deadline, [&](const View& view) -> Status {
    TIFFIN_TRY(context.check_fence(keys.scope));
    LocationQuery query(context.peers, view, keys, digests,
                        {.depth = LocationQuery::Depth::kAllReplicas}, deadline);
    TIFFIN_TRY(query.run());
    TIFFIN_TRY(set_pin_on_replicas(context, view, request, query, deadline));
    TIFFIN_TRY(query.run());
    reply.outcomes.clear();
    for (std::size_t index = 0; index < digests.size(); ++index) {
      const LocationQuery::KeyLocations& found = query[index];
      if (std::ranges::any_of(found.replicas, has_old_pin) ||
          (found.pending && !found.replicas.empty())) {
        return fail(Code::kUnavailable, "'{}' keeps changing; try again",
                    printable(keys.keys[index]));
      }
      reply.outcomes.push_back(found.replicas.empty() ? Outcome::kNo : Outcome::kYes);
    }
    return {};
  }));
  return reply;
}

Result<wire::NumberReply> invalidate(const ClusterContext& context,
                                     const wire::Namespaces& namespaces, const Time& deadline) {
  TIFFIN_TRY(namespaces.check());
  std::atomic<std::uint64_t> count = 0;
  const std::uint64_t id = random_uint64();
  TIFFIN_TRY(context.peers.retry_until(deadline, [&](const View& view) -> Status {
    TIFFIN_TRY(context.membership.check_fence());
    TIFFIN_TRY(context.missed_writes.record_invalidation(view, namespaces));
    const Time end = std::min(deadline, Clock::now() + kMaxFreezeTime);
    const InvalidateNamespace freeze{.namespaces = namespaces,
                                     .id = id,
                                     .freeze_ms = to_ms(end - Clock::now() + kShortTimeout),
                                     .object_store = context.locked_store.object_store_url()};
    std::vector<std::uint64_t> versions(view.size());
    TIFFIN_TRY(fan_out(all_members(view), [&](NodeIndex node_index) -> Status {
      TIFFIN_LET(version, context.peers.call(view, node_index, freeze, {end}));
      versions[node_index] = version.value;
      return {};
    }));
    const InvalidateNamespace remove_all{
        .namespaces = namespaces, .id = id, .highest_version = std::ranges::max(versions)};
    return fan_out(all_members(view), [&](NodeIndex node_index) -> Status {
      TIFFIN_LET(removed, context.peers.call(view, node_index, remove_all, {end}));
      count += removed.value;
      return {};
    });
  }));
  return wire::NumberReply{count};
}

}  // namespace tiffin::cluster

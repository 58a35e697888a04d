#include "server/cluster/operations/cluster_leases.h"

#include <algorithm>

#include "server/cluster/common/key_frames.h"
#include "server/cluster/directory/location_query.h"

namespace tiffin::cluster {

using store::Leases;

ClusterLeases::ClusterLeases(const ClusterContext& context) : context_(context) {
  context.peers.register_handler<AcquireLease>(
      [this](const AcquireLease& request) { return handle_acquire(request); });
  context.peers.register_handler<ReleaseLease>(
      [this](const ReleaseLease& request) { return handle_release(request); });
}

Result<LeaseId> ClusterLeases::open(Origin origin, std::uint64_t ttl_ms) {
  if (const auto known = by_origin_.find(origin); known != by_origin_.end()) return known->second;
  if (leases_.size() >= Leases::kMaxLeases) {
    const Time now = Clock::now();
    std::erase_if(leases_, [&](const auto& entry) TIFFIN_REQUIRES(store_mutex) {
      return entry.second.expiry <= now && by_origin_.erase(entry.second.origin) > 0;
    });
    if (leases_.size() >= Leases::kMaxLeases) return Leases::limit_error();
  }
  const LeaseId id = Leases::new_id();
  leases_[id] = {origin, Leases::expiry_after(ttl_ms), {}};
  return by_origin_[origin] = id;
}

KeyIndices ClusterLeases::Acquisition::missing() const {
  KeyIndices indices;
  for (std::size_t index = 0; index < leased.size(); ++index) {
    if (leased[index].size == 0) indices.push_back(index);
  }
  return indices;
}

Result<ClusterLeases::Replicas> ClusterLeases::acquire(LeaseId id, const wire::Lease& request,
                                                       const Replicas& hints,
                                                       const Time& deadline) {
  Acquisition acquisition{id, request, deadline, Replicas(request.keys.keys.size())};
  bool tries_hints = !hints.empty();
  const auto attempt = [&](const View& view) -> Status {
    TIFFIN_TRY(context_.check_fence(request.keys.scope));
    TIFFIN_TRY(acquire_locally(view.self_member().incarnation, acquisition));
    // If a hint is stale or its node fails, the lookup finds another replica.
    if (std::exchange(tries_hints, false)) static_cast<void>(acquire_at(view, hints, acquisition));
    return acquire_after_lookup(view, acquisition);
  };
  // Before its first view, a node leases only blocks, and has no incarnation.
  TIFFIN_TRY(context_.peers.view() ? context_.peers.retry_until(deadline, attempt)
                                   : acquire_locally(0, acquisition));
  count_misses(acquisition);
  return std::move(acquisition.leased);
}

void ClusterLeases::count_misses(const Acquisition& acquisition) const {
  const wire::Keys& keys = acquisition.request.keys;
  const KeyIndices missing = acquisition.missing();
  for (std::size_t i = 0; i < missing.size();) {
    const StoreLock lock(context_.locked_store);
    for (const std::size_t end = std::min(i + kKeysPerLock, missing.size()); i < end; ++i) {
      context_.store().count(keys.scope.namespace_name,
                             context_.objects().miss_reason(keys.scope, keys.keys[missing[i]]),
                             shm::ReadAmount{.keys = 1});
    }
  }
}

Status ClusterLeases::acquire_locally(std::uint64_t incarnation, Acquisition& acquisition) {
  const wire::Lease& request = acquisition.request;
  const KeyIndices missing = acquisition.missing();
  for (std::size_t i = 0; i < missing.size();) {
    const std::size_t end = std::min(i + kKeysPerLock, missing.size());
    const StoreLock lock(context_.locked_store);
    const auto lease = leases_.find(acquisition.id);
    if (lease == leases_.end()) return Error{Code::kCancelled, "the lease has ended"};
    store::Store& store = context_.store();
    const LeaseId local_id =
        store.leases().open(lease->second.origin, lease->second.expiry, end - i);
    if (local_id == LeaseId::kNone) return Leases::limit_error();
    for (; i < end; ++i) {
      const std::string_view key = request.keys.keys[missing[i]];
      const Slot slot = store.objects().find(request.keys.scope, key);
      if (slot == store::kNoSlot) continue;
      acquisition.leased[missing[i]] = {incarnation, store.objects().size_of(slot)};
      store.lease(local_id, request.keys.scope, key, request.read_ahead);
    }
    store.leases().end_if_empty(local_id);
  }
  context_.locked_store.wakeup().notify();
  return {};
}

Status ClusterLeases::acquire_after_lookup(const View& view, Acquisition& acquisition) {
  const KeyIndices missing = acquisition.missing();
  if (missing.empty()) return {};
  const wire::Keys keys = keys_at(acquisition.request.keys, missing);
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  LocationQuery query(context_.peers, view, keys, digests, {}, acquisition.deadline);
  TIFFIN_TRY(query.run());
  Replicas found(acquisition.leased.size());
  for (std::size_t i = 0; i < missing.size(); ++i) {
    TIFFIN_TRY(query[i].error);
    if (query[i].replicas.empty()) continue;
    const LocationQuery::Replica& replica = query[i].replicas[0];
    found[missing[i]] = {view.members[replica.node_index].incarnation, replica.meta.size};
  }
  return acquire_at(view, found, acquisition);
}

// Leases each key that is still missing on its candidate, in one round. Fails if any is not there.
Status ClusterLeases::acquire_at(const View& view, const Replicas& candidates,
                                 Acquisition& acquisition) {
  const wire::Lease& request = acquisition.request;
  KeysByNode by_node;
  for (const std::size_t index : acquisition.missing()) {
    const std::optional<NodeIndex> node_index = view.index_of(candidates[index].node);
    if (node_index && candidates[index].size != 0) by_node[*node_index].push_back(index);
  }
  const auto acquire_frame = [&](NodeIndex replica, const KeyIndices& indices,
                                 const RpcOptions& rpc) -> Status {
    if (context_.peers.health(view, replica) == transport::Health::kUnresponsive) {
      return fail(Code::kUnavailable, "the node at {} does not answer; check it and the network",
                  view.members[replica].address);
    }
    const AcquireLease acquire{
        {}, keys_at(request.keys, indices), acquisition.id, request.ttl_ms, request.read_ahead};
    TIFFIN_LET(outcomes, call_acquire(view, replica, acquire, rpc));
    shm::ReadAmount hits;
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (outcomes[i] != Outcome::kYes) continue;
      acquisition.leased[indices[i]] = candidates[indices[i]];
      hits += {1, candidates[indices[i]].size};
    }
    const StoreLock lock(context_.locked_store);
    context_.store().count(request.keys.scope.namespace_name, shm::LookupResult::kRemote, hits);
    if (hits.keys == indices.size()) return {};
    return fail(Code::kUnavailable, "a key keeps moving between nodes; try again");
  };
  return fan_out_frames(view, by_node, RpcOptions::with_short_timeout(acquisition.deadline),
                        acquire_frame);
}

// The node is recorded even if the call fails, since the call may have taken effect. If the lease
// has ended meanwhile, a release is queued at once.
Result<std::vector<Outcome>> ClusterLeases::call_acquire(const View& view, NodeIndex node_index,
                                                         const AcquireLease& request,
                                                         const RpcOptions& rpc) {
  auto response =
      context_.peers.call_per_key(view, node_index, request, request.keys.keys.size(), rpc);
  const std::uint64_t replica = view.members[node_index].incarnation;
  const StoreLock lock(context_.locked_store);
  if (const auto lease = leases_.find(request.lease); lease != leases_.end()) {
    lease->second.replica_nodes.insert(replica);
  } else {
    releases_[replica].push_back({request.lease, Leases::expiry_after(request.ttl_ms)});
    thread_.wake();
  }
  return response;
}

bool ClusterLeases::end(LeaseId id, const wire::Keys& keys) {
  const auto found = leases_.find(id);
  if (found == leases_.end()) return false;
  const Lease& lease = found->second;
  context_.store().end_lease(context_.store().leases().find(lease.origin), keys.scope, keys.keys);
  const bool has_remote_keys = !lease.replica_nodes.empty();
  for (const std::uint64_t replica : lease.replica_nodes) {
    if (!keys.keys.empty() && releases_[replica].size() >= kMaxQueuedReleases) continue;
    releases_[replica].push_back({id,
                                  lease.expiry,
                                  std::string(keys.scope.namespace_name),
                                  keys.scope.kind,
                                  {keys.keys.begin(), keys.keys.end()}});
  }
  if (has_remote_keys) ++releases_queued_, thread_.wake();
  if (keys.keys.empty()) {
    by_origin_.erase(lease.origin);
    leases_.erase(found);
  }
  return has_remote_keys;
}

void ClusterLeases::end(Origin origin) {
  if (const auto known = by_origin_.find(origin); known != by_origin_.end()) end(known->second, {});
}

void ClusterLeases::end_all_of(std::uint64_t session) {
  for (auto next = by_origin_.lower_bound({session, 0});
       next != by_origin_.end() && next->first.first == session;) {
    end((next++)->second, {});
  }
}

void ClusterLeases::await_releases(const Time& deadline) {
  StoreLock lock(context_.locked_store);
  for (const std::uint64_t queued = releases_queued_;
       releases_sent_ < queued && context_.locked_store.wait_for_change(deadline);) {
  }
}

// A release that fails is retried until the lease would have expired.
Time ClusterLeases::send_releases() {
  StoreLock lock(context_.locked_store);
  auto releases = std::exchange(releases_, {});
  const std::uint64_t queued = releases_queued_;
  lock.unlock();
  const ViewPtr view = context_.peers.view();
  KeysByNode replicas;
  for (const auto& [replica, node_releases] : releases) {
    if (const std::optional<NodeIndex> node_index = view->index_of(replica)) replicas[*node_index];
  }
  static_cast<void>(fan_out(replicas, [&](NodeIndex node_index) -> Status {
    bool is_healthy = context_.peers.is_healthy(*view, node_index);
    std::erase_if(releases.at(view->members[node_index].incarnation), [&](const Release& release) {
      if (release.expiry <= Clock::now()) return true;
      const ReleaseLease request{
          {}, {{release.ns, release.kind}, {release.keys.begin(), release.keys.end()}}, release.id};
      return is_healthy =
                 is_healthy &&
                 context_.peers.call(*view, node_index, request, {Clock::now() + kShortTimeout})
                     .ok();
    });
    return {};
  }));
  lock.lock();
  for (const auto& [node_index, indices] : replicas) {
    const std::uint64_t replica = view->members[node_index].incarnation;
    for (Release& release : releases[replica]) releases_[replica].push_back(std::move(release));
  }
  releases_sent_ = queued;
  context_.locked_store.notify_all();
  return releases_.empty() ? Time::max() : Clock::now() + kShortTimeout;
}

Result<wire::Outcomes> ClusterLeases::handle_acquire(const AcquireLease& request) const {
  const StoreLock lock(context_.locked_store);
  TIFFIN_TRY(context_.check_fence(request.keys.scope));
  store::Store& store = context_.store();
  const LeaseId id =
      store.leases().open({request.envelope.from, static_cast<std::uint64_t>(request.lease)},
                          Leases::expiry_after(request.ttl_ms), request.keys.keys.size());
  if (id == LeaseId::kNone) return Leases::limit_error();
  wire::Outcomes reply;
  for (const std::string_view key : request.keys.keys) {
    const Slot slot = store.objects().find(request.keys.scope, key);
    if (slot != store::kNoSlot) store.lease(id, slot, request.read_ahead);
    reply.outcomes.push_back(slot != store::kNoSlot ? Outcome::kYes : Outcome::kNo);
  }
  store.leases().end_if_empty(id);
  context_.locked_store.wakeup().notify();
  return reply;
}

Result<wire::NumberReply> ClusterLeases::handle_release(const ReleaseLease& request) const {
  const StoreLock lock(context_.locked_store);
  store::Store& store = context_.store();
  store.end_lease(
      store.leases().find({request.envelope.from, static_cast<std::uint64_t>(request.lease)}),
      request.keys.scope, request.keys.keys);
  context_.locked_store.wakeup().notify();
  return wire::NumberReply{};
}

}  // namespace tiffin::cluster

#include "server/cluster/operations/cluster_leases.h"

#include <algorithm>

#include "server/cluster/directory/location_query.h"
#include "util/random.h"

namespace tiffin::cluster {

using store::Leases;

ClusterLeases::ClusterLeases(const ClusterContext& context)
    : context_(context), last_id_(random_uint64() >> 2U) {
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
  const LeaseId id{++last_id_};
  leases_[id] = {origin, Leases::expiry_after(ttl_ms), {}};
  return by_origin_[origin] = id;
}

Result<wire::Outcomes> ClusterLeases::acquire(LeaseId id, const wire::Lease& request,
                                              const Time& deadline) {
  std::vector<Outcome> outcomes(request.keys.keys.size(), Outcome::kNo);
  TIFFIN_TRY(context_.peers.retry_until(deadline, [&](const View& view) -> Status {
    TIFFIN_TRY(context_.check_fence(request.keys.scope));
    TIFFIN_TRY(acquire_locally(id, request, outcomes));
    return acquire_remotely(view, id, request, outcomes, deadline);
  }));
  const StoreLock lock(context_.locked_store);
  for (std::size_t index = 0; index < outcomes.size(); ++index) {
    if (outcomes[index] != Outcome::kNo) continue;
    context_.store().count(
        context_.objects().miss_reason(request.keys.scope, request.keys.keys[index]), {.keys = 1});
  }
  return wire::Outcomes{outcomes, id};
}

Status ClusterLeases::acquire_locally(LeaseId id, const wire::Lease& request,
                                      std::span<Outcome> outcomes) {
  const StoreLock lock(context_.locked_store);
  const auto lease = leases_.find(id);
  if (lease == leases_.end()) return Error{Code::kCancelled, "the lease has ended"};
  store::Store& store = context_.store();
  const LeaseId local_id =
      store.leases().open(lease->second.origin, lease->second.expiry, outcomes.size());
  if (local_id == LeaseId::kNone) return Leases::limit_error();
  for (std::size_t index = 0; index < outcomes.size(); ++index) {
    const std::string_view key = request.keys.keys[index];
    if (outcomes[index] == Outcome::kYes || !store.contains(request.keys.scope, key)) continue;
    store.lease(local_id, request.keys.scope, key, request.read_ahead);
    outcomes[index] = Outcome::kYes;
  }
  store.leases().end_if_empty(local_id);
  context_.locked_store.wakeup().notify();
  return {};
}

Status ClusterLeases::acquire_remotely(const View& view, LeaseId id, const wire::Lease& request,
                                       std::span<Outcome> outcomes, const Time& deadline) {
  KeyIndices missing = all_indices(outcomes.size());
  std::erase_if(missing, [&](std::size_t index) { return outcomes[index] == Outcome::kYes; });
  if (missing.empty()) return {};
  const wire::Keys keys = keys_at(request.keys, missing);
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  LocationQuery query(context_.peers, view, keys, digests, {}, deadline);
  TIFFIN_TRY(query.run());
  KeysByNode by_node;
  for (std::size_t index = 0; index < missing.size(); ++index) {
    TIFFIN_TRY(query[index].error);
    if (!query[index].replicas.empty())
      by_node[query[index].replicas[0].node_index].push_back(index);
  }
  return fan_out(by_node, [&](NodeIndex replica, const KeyIndices& indices) -> Status {
    std::vector<Outcome> acquired;
    TIFFIN_TRY(call_acquire(view, replica,
                            {{}, keys_at(keys, indices), id, request.ttl_ms, request.read_ahead},
                            acquired, deadline));
    const StoreLock lock(context_.locked_store);
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (acquired[i] != Outcome::kYes) continue;
      outcomes[missing[indices[i]]] = Outcome::kYes;
      context_.store().count(shm::LookupResult::kRemote,
                             {1, query[indices[i]].replicas[0].meta.size});
    }
    if (std::ranges::count(acquired, Outcome::kYes) == std::ssize(acquired)) return {};
    return fail(Code::kUnavailable, "a key keeps moving between nodes; try again");
  });
}

// The node is recorded even if the call fails, since the call may have taken effect. If the lease
// has ended meanwhile, a release is queued at once.
Status ClusterLeases::call_acquire(const View& view, NodeIndex node_index,
                                   const AcquireLease& request, std::vector<Outcome>& outcomes,
                                   const Time& deadline) {
  auto response = context_.peers.call_per_key(view, node_index, request, request.keys.keys.size(),
                                              RpcOptions::with_short_timeout(deadline));
  const std::uint64_t replica = view.members[node_index].incarnation;
  const StoreLock lock(context_.locked_store);
  if (const auto lease = leases_.find(request.lease); lease != leases_.end()) {
    lease->second.replica_nodes.insert(replica);
  } else {
    releases_[replica].push_back({request.lease, Leases::expiry_after(request.ttl_ms)});
    thread_.wake();
  }
  if (!response.ok()) return response.error();
  outcomes = std::move(*response);
  return {};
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

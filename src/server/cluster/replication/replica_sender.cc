#include "server/cluster/replication/replica_sender.h"

#include <algorithm>
#include <set>

#include "server/cluster/directory/location_query.h"
#include "util/random.h"

namespace tiffin::cluster {
namespace {

// Limits the space that a receiver reserves for one request.
constexpr std::uint64_t kRequestBytes = 64 * kMiB;
// How many nodes are tried when looking for spare capacity.
constexpr std::size_t kMaxSpareReceivers = 8;

// Asks `replica` to make durable those of `indices` that need a disk, and removes from `indices`
// the ones for which that fails. Returns whether the node's disk lacked space.
Result<bool> filter_durable(const ClusterContext& context, const View& view, const Scope& scope,
                            NodeIndex replica, std::span<const ReplicationTask> tasks,
                            KeyIndices& indices, const RpcOptions& rpc) {
  MakeDurable request{.keys = {scope, {}}};
  KeyIndices requested;
  std::erase_if(indices, [&](std::size_t index) {
    if (!tasks[index].needs_disk) return false;
    requested.push_back(index);
    request.keys.keys.push_back(tasks[index].key);
    request.versions.push_back(tasks[index].version);
    return true;
  });
  if (requested.empty()) return false;
  TIFFIN_LET(outcomes,
             context.peers.call_per_key(view, replica, std::move(request), requested.size(), rpc));
  for (std::size_t i = 0; i < requested.size(); ++i) {
    if (outcomes[i] == Outcome::kYes) indices.push_back(requested[i]);
  }
  return std::ranges::count(outcomes, Outcome::kNoSpace) > 0;
}

class ReplicaSender {
 public:
  ReplicaSender(const ClusterContext& context, const View& view, const Scope& scope,
                std::span<ReplicationTask> tasks, const ReplicationOptions& options)
      : context_(context),
        view_(view),
        scope_(scope),
        tasks_(tasks),
        options_(options),
        descriptors_(tasks.size()),
        next_receiver_(tasks.size()) {}

  Status run(TimeBudget& budget) {
    load_descriptors();
    choose_receivers();
    for (KeysByNode by_node = plan(); !by_node.empty(); by_node = plan()) {
      if (Status in_time = budget.check(); !in_time.ok()) return failure_.ok() ? in_time : failure_;
      // Leave time to try another receiver.
      const auto idle_timeout = std::clamp<Clock::duration>((budget.deadline() - Clock::now()) / 2,
                                                            kShortTimeout / 4, 2 * kShortTimeout);
      static_cast<void>(fan_out(by_node, [&](NodeIndex receiver, const KeyIndices& indices) {
        const Status sent = send(receiver, indices, budget, idle_timeout);
        const std::scoped_lock lock(mutex_);
        if (!sent.ok()) failed_.insert(receiver), failure_ = sent;
        return sent;
      }));
    }
    load_descriptors();
    const auto unfinished = std::ranges::find_if_not(tasks_, &ReplicationTask::is_done);
    if (unfinished == tasks_.end()) return {};
    TIFFIN_TRY(failure_);
    return fail(lacked_space_ ? Code::kStoreFull : Code::kUnavailable,
                "no other node {}{} a copy of '{}'; {}add a node",
                unfinished->needs_disk ? "with a disk " : "",
                lacked_space_ ? "has room for" : "can take", printable(unfinished->key),
                lacked_space_ ? "remove or unpin some, or " : "");
  }

 private:
  void load_descriptors() {
    const StoreLock lock(context_.locked_store);
    for (std::size_t index = 0; index < tasks_.size(); ++index) {
      ReplicationTask& task = tasks_[index];
      std::erase_if(task.replicas, [&](std::uint64_t replica) { return !view_.contains(replica); });
      if (task.is_done()) continue;
      const Slot slot = context_.objects().find(scope_, task.key);
      task.gone = slot == store::kNoSlot || context_.objects()[slot].version != task.version;
      if (task.gone) continue;
      descriptors_[index] = context_.local_replicas.descriptor_of(slot);
    }
  }

  // The whole batch uses one order of receivers, so that its values stay together.
  void choose_receivers() {
    std::set<std::string_view> hosts;
    std::set<std::string_view> disk_hosts;
    for (NodeIndex node_index = 0; node_index < view_.size(); ++node_index) {
      if (node_index != view_.self) receivers_.push_back(node_index);
      if (node_index == view_.self && options_.is_move) continue;
      hosts.insert(view_.members[node_index].host);
      if (view_.members[node_index].has_disk()) disk_hosts.insert(view_.members[node_index].host);
    }
    host_count_ = hosts.size();
    disk_host_count_ = disk_hosts.size();
    if (std::ranges::all_of(tasks_, &ReplicationTask::needs_disk))
      std::erase_if(receivers_,
                    [&](NodeIndex node_index) { return !view_.members[node_index].has_disk(); });
    std::ranges::shuffle(receivers_, std::mt19937_64(random_uint64()));
    const auto unhealthy = std::ranges::partition(receivers_, [&](NodeIndex node_index) {
      return context_.peers.is_healthy(view_, node_index);
    });
    if (options_.evict) return;
    receivers_.resize(std::min(receivers_.size() - unhealthy.size(), kMaxSpareReceivers));
  }

  KeysByNode plan() {
    KeysByNode by_node;
    for (std::size_t index = 0; index < tasks_.size(); ++index) {
      const ReplicationTask& task = tasks_[index];
      if (task.is_done()) continue;
      std::set<std::string_view> hosts;
      for (const std::uint64_t replica : task.replicas)
        hosts.insert(view_.members[view_.node_indices.at(replica)].host);
      for (std::size_t planned = task.replicas.size();
           planned < task.wanted && next_receiver_[index] < receivers_.size();) {
        const NodeIndex node_index = receivers_[next_receiver_[index]++];
        const membership::Member& member = view_.members[node_index];
        if (failed_.contains(node_index) ||
            std::ranges::count(task.replicas, member.incarnation) > 0)
          continue;
        if (task.needs_disk && !member.has_disk()) continue;
        if (hosts.size() < (task.needs_disk ? disk_host_count_ : host_count_) &&
            !hosts.insert(member.host).second)
          continue;
        by_node[node_index].push_back(index);
        ++planned;
      }
    }
    return by_node;
  }

  Status send(NodeIndex receiver, std::span<const std::size_t> indices, TimeBudget& budget,
              Clock::duration idle_timeout) {
    while (!indices.empty()) {
      PullReplicas request{.scope = scope_, .evict = options_.evict, .atomic = options_.atomic};
      for (std::uint64_t bytes = 0; request.descriptors.size() < indices.size() &&
                                    (options_.atomic || bytes < kRequestBytes);) {
        bytes += request.descriptors.emplace_back(descriptors_[indices[request.descriptors.size()]])
                     .meta.size;
      }
      const std::size_t count = request.descriptors.size();
      TIFFIN_LET(outcomes, context_.peers.call_per_key(view_, receiver, std::move(request), count,
                                                       budget.rpc_options(idle_timeout)));
      KeyIndices stored;
      for (std::size_t i = 0; i < count; ++i) {
        if (outcomes[i] == Outcome::kYes) stored.push_back(indices[i]);
      }
      TIFFIN_LET(disk_is_full, filter_durable(context_, view_, scope_, receiver, tasks_, stored,
                                              budget.rpc_options(idle_timeout)));
      const std::scoped_lock lock(mutex_);
      for (const std::size_t index : stored)
        tasks_[index].replicas.push_back(view_.members[receiver].incarnation);
      lacked_space_ =
          lacked_space_ || disk_is_full || std::ranges::count(outcomes, Outcome::kNoSpace) > 0;
      indices = indices.subspan(count);
    }
    return {};
  }

  const ClusterContext& context_;
  const View& view_;
  Scope scope_;
  std::span<ReplicationTask> tasks_;
  const ReplicationOptions& options_;
  std::vector<ObjectDescriptor> descriptors_;
  std::vector<std::size_t> next_receiver_;
  std::vector<NodeIndex> receivers_;
  std::size_t host_count_ = 0;
  std::size_t disk_host_count_ = 0;
  std::mutex mutex_;  // Guards the state below, and the tasks' `replicas`, during parallel calls.
  std::set<NodeIndex> failed_;
  Status failure_;
  bool lacked_space_ = false;
};

// Values are marked `moving_out` before the other replicas are counted. So if two nodes each rely
// on the other's replica, at least one of them sees the other's mark.
class ReplicaMover {
 public:
  ReplicaMover(const ClusterContext& context, const wire::Keys& keys, MoveMode mode)
      : context_(context), mode_(mode), keys_{keys.scope, {}} {
    const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
    const StoreLock lock(context.locked_store);
    is_leaving_ = context.local_replicas.draining;
    const store::ObjectTable& objects = context.objects();
    for (std::size_t index = 0; index < digests.size(); ++index) {
      const Slot slot = objects.find(keys.scope, keys.keys[index]);
      if (slot == store::kNoSlot) continue;
      if (is_kept_by_lease(slot)) {
        leased_ = fail(Code::kLeased, "'{}' is leased; it moves when the lease ends",
                       printable(keys.keys[index]));
      } else if (context.local_replicas.moving_out.insert(digests[index]).second) {
        keys_.keys.push_back(keys.keys[index]);
        digests_.push_back(digests[index]);
        local_.push_back({.meta = context.local_replicas.meta_of(slot), .pin = objects[slot].pin});
        // A flush fails while a hard pin here lacks its disk copy. It would succeed if the pin
        // moved to a node without a disk, so only a node that is stopping may send it there.
        needs_disk_.push_back(objects[slot].copy != store::DiskCopy::kNone ||
                              (objects[slot].pin == Pin::kHard && context.locked_store.has_disk() &&
                               mode != MoveMode::kShutdown));
      }
    }
  }
  ReplicaMover(const ReplicaMover&) = delete;
  ReplicaMover& operator=(const ReplicaMover&) = delete;
  ~ReplicaMover() {
    const StoreLock lock(context_.locked_store);
    for (const Digest& digest : digests_) context_.local_replicas.moving_out.erase(digest);
  }

  Status run(TimeBudget& budget, MoveResult& moved) {
    const ViewPtr view = context_.peers.view();
    TIFFIN_TRY(context_.check_fence(keys_.scope));
    TIFFIN_LET(tasks, count_replicas(*view, budget));
    Status replicated = send_replicas(context_, *view, keys_.scope, tasks,
                                      {.evict = false, .is_move = true}, budget);
    if (!replicated.ok() && mode_ != MoveMode::kIfSpareCapacity)
      replicated = send_replicas(context_, *view, keys_.scope, tasks, {.is_move = true}, budget);

    StoreLock lock(context_.locked_store);
    await_release(tasks);
    if (!context_.peers.is_current(*view)) return view_mismatch();
    const store::ObjectTable& objects = context_.objects();
    for (std::size_t index = 0; index < tasks.size(); ++index) {
      const Slot slot = objects.find(keys_.scope, keys_.keys[index]);
      const std::size_t enough = mode_ == MoveMode::kShutdown ? 1 : tasks[index].wanted;
      if (slot == store::kNoSlot || tasks[index].replicas.size() < enough) continue;
      const store::Object& object = objects[slot];
      if (object.version != local_[index].meta.version || object.pin > local_[index].pin ||
          is_kept_by_lease(slot) || (object.copy != store::DiskCopy::kNone && !needs_disk_[index]))
        continue;
      ++moved.objects;
      moved.bytes += objects.size_of(slot);
      context_.store().unlink(slot, store::RemovalReason::kMoved);
    }
    context_.locked_store.wakeup().notify();
    return replicated.ok() ? leased_ : replicated;
  }

 private:
  bool is_kept_by_lease(Slot slot) const TIFFIN_REQUIRES(store_mutex) {
    return mode_ != MoveMode::kShutdown && context_.objects().is_leased(slot);
  }

  // The receiver may reply before the sending thread releases its reference. The move would then
  // seem to have freed nothing, and a put that waits for space would cause another move, or fail.
  void await_release(std::span<const ReplicationTask> tasks) TIFFIN_REQUIRES(store_mutex) {
    const auto is_being_sent = [&](std::string_view key) TIFFIN_REQUIRES(store_mutex) {
      const Slot slot = context_.objects().find(keys_.scope, key);
      return slot != store::kNoSlot && context_.locked_store.reader().is_referenced(slot);
    };
    const Time deadline = Clock::now() + InflightReads::kMaxWait;
    for (const ReplicationTask& task : tasks) {
      while (task.is_done() && is_being_sent(task.key)) {
        if (!context_.locked_store.wait_for_change(deadline)) return;
      }
    }
  }

  Result<std::vector<ReplicationTask>> count_replicas(const View& view, TimeBudget& budget) {
    LocationQuery query(context_.peers, view, keys_, digests_, {}, budget.deadline());
    TIFFIN_TRY(query.run());
    const auto disks = static_cast<std::size_t>(
        std::ranges::count_if(view.members, &membership::Member::has_disk));
    std::vector<ReplicationTask> tasks;
    KeysByNode replicas;
    for (std::size_t index = 0; index < digests_.size(); ++index) {
      const ValueMeta& meta = local_[index].meta;
      // Only a node that is leaving may reduce the number of replicas for lack of other nodes.
      const std::size_t eligible = needs_disk_[index] ? disks : view.size();
      const std::size_t most = is_leaving_ ? std::max<std::size_t>(eligible, 2) - 1 : eligible;
      tasks.push_back({keys_.keys[index],
                       meta.version,
                       std::min<std::size_t>(meta.replication_factor, most),
                       {},
                       needs_disk_[index]});
      // This node's repair has yet to delete an older version, and no other node would.
      tasks.back().gone = mode_ != MoveMode::kShutdown && !query[index].replicas.empty() &&
                          query[index].replicas.back().meta.version < meta.version;
      if (tasks.back().gone) continue;
      for (const LocationQuery::Replica& replica : query[index].replicas) {
        if (replica.can_replace(local_[index])) replicas[replica.node_index].push_back(index);
      }
    }
    // If the call fails, the node counts only for the keys that need no disk.
    static_cast<void>(fan_out(replicas, [&](NodeIndex replica) -> Status {
      TIFFIN_TRY(filter_durable(context_, view, keys_.scope, replica, tasks, replicas.at(replica),
                                budget.rpc_options(2 * kShortTimeout)));
      return {};
    }));
    for (const auto& [replica, indices] : replicas) {
      for (const std::size_t index : indices)
        tasks[index].replicas.push_back(view.members[replica].incarnation);
    }
    return tasks;
  }

  const ClusterContext& context_;
  MoveMode mode_;
  bool is_leaving_ = false;
  wire::Keys keys_;
  std::vector<Digest> digests_;
  std::vector<ReplicaStatReply::Item> local_;
  std::vector<bool> needs_disk_;
  Status leased_;
};

}  // namespace

Status send_replicas(const ClusterContext& context, const View& view, const Scope& scope,
                     std::span<ReplicationTask> tasks, const ReplicationOptions& options,
                     TimeBudget& budget) {
  return ReplicaSender(context, view, scope, tasks, options).run(budget);
}

void move_out(const ClusterContext& context, const wire::Keys& keys, MoveMode mode,
              TimeBudget& budget, MoveResult& moved) {
  const Status status = ReplicaMover(context, keys, mode).run(budget, moved);
  if (!status.ok()) moved.failure = status;
}

}  // namespace tiffin::cluster

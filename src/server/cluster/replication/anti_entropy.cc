#include "server/cluster/replication/anti_entropy.h"

#include <algorithm>
#include <unordered_set>

#include "server/cluster/common/key_batches.h"

namespace tiffin::cluster {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr milliseconds kShortPause{50};
// A scan is cheaper once all members are synced with the directory, so it waits this long for that.
constexpr seconds kSyncTimeout{3};
constexpr seconds kMaxRepairBackoff{16};
constexpr seconds kRoutineInterval{60};
constexpr seconds kRepairBatchTimeout{5};

// Sorts replica nodes by which should keep the value, with the same result on every node: first one
// node of each host, and nodes with disks before the others.
std::vector<NodeIndex> by_retention_priority(const View& view, std::vector<NodeIndex> replicas) {
  std::ranges::sort(replicas, {}, [&](NodeIndex node_index) {
    return std::pair(!view.members[node_index].has_disk(), node_index);
  });
  std::set<std::string_view> hosts;
  std::vector<NodeIndex> firsts;
  std::erase_if(replicas, [&](NodeIndex node_index) {
    const bool is_first = hosts.insert(view.members[node_index].host).second;
    if (is_first) firsts.push_back(node_index);
    return is_first;
  });
  firsts.insert(firsts.end(), replicas.begin(), replicas.end());
  return firsts;
}

}  // namespace

void AntiEntropy::request_full_scan() {
  scan_requested_ = true;
  thread_.wake();
}

Time AntiEntropy::run() {
  // A node that has rejoined first deletes or hides the named keys that may have changed meanwhile.
  if (const auto recovery = context_.membership.recovery()) return run_recovery(*recovery);
  const Time now = Clock::now();
  if (ViewPtr view = context_.peers.view(); view != view_) {
    view_ = std::move(view);
    view_since_ = due_ = now;
    retry_after_ = {};
    cursor_ = 0;
    is_full_scan_ = true;
    is_unfinished_ = false;
  }
  if (cursor_ == 0 && scan_requested_.exchange(false)) {
    is_full_scan_ = true;
    // The delay lets a burst of requests share one scan.
    due_ = std::min(due_, now + kShortTimeout);
  }
  if (now < due_) return due_;
  if (now < view_since_ + kSyncTimeout && directory_.unsynced_count() > 0) return now + kShortPause;
  return due_ = scan_step();
}

Time AntiEntropy::run_recovery(const MembershipManager::Recovery& recovery) {
  if (!recover(context_, recovery, recovery_counts_).ok()) return Clock::now() + kShortPause;
  std::exchange(recovery_counts_, {}).log();
  context_.publisher.wake();
  return Clock::now();
}

Time AntiEntropy::scan_step() {
  const Time start = Clock::now();
  KeyBatches batches;
  const bool more =
      context_.local_replicas.scan(cursor_, [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
        const store::ObjectTable& objects = context_.objects();
        const store::Object& object = objects[slot];
        // `replicas` is the number of copies wanted, not the number that exist.
        if (is_full_scan_ ? object.replicas > 1 || object.kind == KeyKind::kNamed
                          : object.replicas > 1 && object.pin == Pin::kHard) {
          batches.add(objects, slot);
        }
      });
  for (const wire::Keys& keys : batches.to_requests())
    is_unfinished_ = !repair_batch(keys).ok() || is_unfinished_;
  const Time now = Clock::now();
  // Pause for as long as the step took, so that clients get the lock.
  if (more) return now + std::min<Clock::duration>(now - start, kShortPause);
  cursor_ = 0;
  if (std::exchange(is_unfinished_, false) || scan_requested_) {
    retry_after_ = std::clamp<Clock::duration>(2 * retry_after_, kShortTimeout, kMaxRepairBackoff);
    return now + retry_after_;
  }
  is_full_scan_ = false;
  retry_after_ = {};
  return now + kRoutineInterval;
}

Status AntiEntropy::repair_batch(const wire::Keys& keys) {
  // For named keys, this fails unless this node has a valid membership lease and has recovered.
  TIFFIN_TRY(context_.check_fence(keys.scope));
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  TimeBudget budget(kRepairBatchTimeout);
  LocationQuery query(context_.peers, *view_, keys, digests, {}, budget.deadline());
  TIFFIN_TRY(query.run());
  RepairPlan plan{.version_limits = std::vector<std::uint64_t>(digests.size())};
  for (std::size_t index = 0; index < digests.size(); ++index) {
    TIFFIN_TRY(query[index].error);
    // An older version may be on a node that did not reply, or in transit, so the scan is repeated.
    is_unfinished_ =
        is_unfinished_ || query[index].is_partial || query[index].pending ||
        std::ranges::any_of(query[index].replicas, &ReplicaStatReply::Item::moving_out);
    plan_repair(query[index], index, keys.keys[index], plan);
  }

  // An older hard pin that was written outside the cluster may be a user's only copy of different
  // data, so it is hidden, not deleted. This comes first, or a new replica could overwrite it.
  const Status superseded =
      plan.superseding.empty() ? Status() : drop_superseded(keys, digests, plan, budget.deadline());
  if (!superseded.ok()) {
    std::unordered_set<std::string_view> postponed;
    for (const std::size_t index : plan.superseding) postponed.insert(keys.keys[index]);
    std::erase_if(plan.repairs,
                  [&](const ReplicationTask& task) { return postponed.contains(task.key); });
  }
  Status repaired;
  if (!plan.repairs.empty()) {
    repaired = send_replicas(context_, *view_, keys.scope, plan.repairs, {.evict = false}, budget);
    if (!repaired.ok())
      repaired = send_replicas(context_, *view_, keys.scope, plan.repairs, {}, budget);
    for (const ReplicationTask& repair : plan.repairs)
      repaired_ += repair.replicas.size() >= repair.wanted ? 1 : 0;
  }
  TIFFIN_TRY(superseded);
  MoveResult trimmed;
  // move_out() deletes a surplus replica once it has confirmed that other nodes have enough. If
  // they do not, it first copies the value, but only to nodes with spare capacity.
  if (!plan.surplus.empty())
    move_out(context_, keys_at(keys, plan.surplus), MoveMode::kIfSpareCapacity, budget, trimmed);
  return repaired.ok() ? trimmed.failure : repaired;
}

// An older version may be on a disk, so the newer one is made durable first.
Status AntiEntropy::drop_superseded(const wire::Keys& keys, std::span<const Digest> digests,
                                    const RepairPlan& plan, const Time& deadline) {
  std::vector<LoggedWrite> writes;
  LocalReplicas::OverwriteGuard guard(context_.local_replicas);
  {
    StoreLock lock(context_.locked_store);
    const auto is_gone = [&](std::size_t index) TIFFIN_REQUIRES(store_mutex) {
      const Slot slot = context_.objects().find(keys.scope, keys.keys[index]);
      return slot == store::kNoSlot ||
             context_.objects()[slot].version < plan.version_limits[index];
    };
    std::vector<Slot> slots;
    for (const std::size_t index : plan.superseding) {
      writes.push_back({digests[index].low, plan.version_limits[index]});
      const Slot slot = context_.objects().find(keys.scope, keys.keys[index]);
      if (slot == store::kNoSlot || !context_.locked_store.has_disk()) continue;
      // A hard pin whose write has failed has no disk copy, and must get one all the same.
      const store::Object& object = context_.objects()[slot];
      if (object.copy != store::DiskCopy::kNone || object.pin == Pin::kHard) slots.push_back(slot);
    }
    TIFFIN_TRY(context_.locked_store.wait_until_durable(slots, deadline));
    if (std::ranges::any_of(plan.superseding, is_gone))
      return fail(Code::kUnavailable, "a value was removed or lost during its repair");
    for (const std::size_t index : plan.superseding)
      guard.add(digests[index], plan.version_limits[index]);
  }
  // Offline nodes may have older versions too. Logging each key (by half of its digest) and version
  // makes them drop those when they return.
  TIFFIN_TRY(context_.prepare_to_write(*view_, keys.scope));
  TIFFIN_TRY(context_.missed_writes.log_writes(*view_, writes));
  LocationQuery all(
      context_.peers, *view_, keys, digests,
      {.depth = LocationQuery::Depth::kAllReplicas, .writing = true, .is_repair = true}, deadline);
  std::vector<Outcome> dropped(digests.size());
  // `true` forces the deletion even of leased values.
  return all.delete_older(plan.superseding, plan.version_limits, true, dropped);
}

void AntiEntropy::plan_repair(const LocationQuery::KeyLocations& found, std::size_t index,
                              std::string_view key, RepairPlan& plan) const {
  const auto own =
      std::ranges::find(found.replicas, view_->self, &LocationQuery::Replica::node_index);
  // Only the nodes with the newest version repair a key.
  if (own == found.replicas.end() || own->moving_out ||
      own->meta.version < found.replicas.front().meta.version)
    return;
  if (found.replicas.back().meta.version < own->meta.version) {
    plan.superseding.push_back(index);
    plan.version_limits[index] = own->meta.version;
  }
  // Only replicas at least as good as ours count: the same version, no lower replication factor,
  // and hard-pinned if ours is. So a node never gives up its replica in favour of a weaker one.
  std::vector<NodeIndex> equivalent;
  for (const LocationQuery::Replica& replica : found.replicas) {
    if (replica.can_replace(*own)) equivalent.push_back(replica.node_index);
  }
  equivalent = by_retention_priority(*view_, std::move(equivalent));
  const std::size_t wanted = std::min<std::size_t>(own->meta.replication_factor, view_->size());
  const auto rank =
      static_cast<std::size_t>(std::ranges::find(equivalent, view_->self) - equivalent.begin());
  if (rank >= wanted) plan.surplus.push_back(index);
  if (rank > 0 || equivalent.size() >= wanted) return;
  ReplicationTask& repair =
      plan.repairs.emplace_back(ReplicationTask{key, own->meta.version, wanted, {}});
  for (const NodeIndex node_index : equivalent)
    repair.replicas.push_back(view_->members[node_index].incarnation);
}

}  // namespace tiffin::cluster

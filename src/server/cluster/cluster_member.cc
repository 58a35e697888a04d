#include "server/cluster/cluster_member.h"

#include "server/cluster/operations/broadcast_ops.h"
#include "server/cluster/operations/mutations.h"
#include "server/cluster/replication/rejoin_recovery.h"
#include "server/cluster/replication/replica_receiver.h"
#include "util/blocking.h"
#include "util/fiber/fiber_pool.h"
#include "util/log.h"

namespace tiffin::cluster {
namespace {

// Each value has two location records. The further factor allows for members with larger stores.
std::size_t max_records_of(const LockedStore& locked_store) {
  return std::max<std::size_t>(std::size_t{4} * locked_store.index_header().max_slots, 4 * kMiB);
}

}  // namespace

ClusterMember::ClusterMember(LockedStore& locked_store,
                             transport::ConnectionOptions connection_options,
                             std::shared_ptr<membership::MembershipStore> membership_store,
                             membership::Member self, const NetworkOptions& options)
    : locked_store_(locked_store),
      liveness_(options.liveness),
      peers_(locked_store, std::move(connection_options), [this] { membership_.refresh(); }),
      directory_(max_records_of(locked_store),
                 [this](std::uint64_t watcher, const Digest& digest) {
                   key_watcher_.queue_notification(watcher, digest);
                 }),
      invalidation_check_(locked_store, membership_store, options),
      membership_(locked_store, peers_, std::move(membership_store), std::move(self), options,
                  {[this, cluster = options.cluster](const membership::NodeRecord& record) {
                     return on_registered(record, cluster);
                   },
                   [this](const View* before, const ViewPtr& now) { on_view(before, now); }}) {
  peers_.register_handler<DirectoryLookup>(
      [this](const DirectoryLookup& request) { return directory_.lookup(request); });
  peers_.register_handler<BeginSync>(
      [this](const BeginSync& request) { return directory_.begin_sync(request); });
  peers_.register_handler<PublishEntries>(
      [this](const PublishEntries& request) { return directory_.publish(request); });
  peers_.register_handler<ConfirmUnchanged>(
      [this](const ConfirmUnchanged& request) { return directory_.confirm(request); });
  peers_.register_handler<PullReplicas>(
      [this](const PullReplicas& request, const ProgressCallback& report_progress) {
        return receive_replicas(context_, request, report_progress);
      });
  register_mutation_handlers(context_);
  register_broadcast_handlers(context_);
}

Status ClusterMember::serve_before_join(store::DiskIdentity disk_identity) {
  locked_store_.set_sole_member(true);
  return invalidation_check_.start(std::move(disk_identity));
}

Status ClusterMember::join(std::function<void(KeyWatcher::Id)> on_found) {
  local_replicas_.initialize();
  TIFFIN_TRY(membership_.join());
  TIFFIN_TRY(publisher_.start());
  TIFFIN_TRY(anti_entropy_.start());
  TIFFIN_TRY(key_watcher_.start(std::move(on_found)));
  TIFFIN_TRY(leases_.start());
  TIFFIN_TRY(spiller_.start());
  TIFFIN_TRY(drainer_.start());
  TIFFIN_TRY(quota_sharing_.start());
  // Once the publisher is synced, every other member has this node in its view.
  const Time deadline = Clock::now() + (3 * kShortTimeout);
  while (!publisher_.is_synced() && Clock::now() < deadline) {
    sleep_for(std::chrono::milliseconds(5));
  }
  invalidation_check_.stop();
  const StoreLock lock(locked_store_);
  has_joined_ = true;
  locked_store_.wakeup().notify();
  return {};
}

// Replication needs both directory nodes of a key, so it may have to wait until a dead one is
// removed from the membership.
Status ClusterMember::hand_over() {
  constexpr std::chrono::seconds kMaxStallTime{15};
  const Status moved = drainer_.hand_over(std::min(liveness_ + (2 * kShortTimeout), kMaxStallTime));
  membership_.announce_stop();
  return moved;
}

void ClusterMember::leave() {
  invalidation_check_.stop();
  quota_sharing_.stop();
  drainer_.stop();
  spiller_.stop();
  leases_.stop();
  key_watcher_.stop();
  anti_entropy_.stop();
  publisher_.stop();
  {
    std::unique_lock lock(mutex_);
    task_ended_.wait(lock, [&] { return tasks_ == 0; });
  }
  missed_writes_.save_log();
  membership_.leave();
  const StoreLock lock(locked_store_);
  locked_store_.store().set_unlink_listener(nullptr);
}

Status ClusterMember::spawn(std::function<void()> task) {
  const auto end = [this] {
    const std::scoped_lock lock(mutex_);
    --tasks_;
    task_ended_.notify_all();
  };
  {
    const std::scoped_lock lock(mutex_);
    if (locked_store_.is_stopping()) return stopping_error();
    if (tasks_ >= kMaxTasks) {
      return fail(Code::kUnavailable,
                  "{} calls are already waiting for other nodes; check those nodes", kMaxTasks);
    }
    ++tasks_;
  }
  const auto body = [task = std::move(task), end]() mutable {
    std::exchange(task, nullptr)();
    end();
  };
  const Status started = spawn_fiber(body);
  if (!started.ok()) end();
  return started;
}

Result<wire::Outcomes> ClusterMember::commit(const PendingPut& put, TimeBudget& budget) {
  return cluster::commit(context_, put,
                         {[this](std::span<const Digest> digests) { key_watcher_.wake(digests); },
                          [this] { anti_entropy_.request_full_scan(); }},
                         budget);
}

Stats ClusterMember::stats() {
  const ViewPtr view = peers_.view();
  return {
      {"cluster_health", health_of(context_)},
      {"cluster_nodes", view ? std::uint64_t{view->size()} : 0},
      {"cluster_away_nodes", view ? std::uint64_t{view->offline_with_disks} : 0},
      {"cluster_records", directory_.record_count()},
      {"peer_errors", peers_.errors()},
      {"spilled_objects", spiller_.moved().objects},
      {"spilled_bytes", spiller_.moved().bytes},
      {"repaired_objects", anti_entropy_.repaired()},
      {"borrowed_blocks", locator_.hot_blocks_fetched()},
  };
}

// The disks record this start only after etcd has the matching node record.
Status ClusterMember::on_registered(const membership::NodeRecord& record,
                                    const std::string& cluster) {
  if (!std::exchange(has_recorded_start_, true)) {
    const StoreLock lock(locked_store_);
    TIFFIN_TRY(locked_store_.disk().commit_start(cluster, locked_store_.lock_sharing()));
  }
  apply_invalidations(context_, record).log();
  return {};
}

void ClusterMember::on_view(const View* before, const ViewPtr& now) {
  directory_.set_view(now);
  publisher_.wake();
  anti_entropy_.wake();
  key_watcher_.wake_all();
  if (before != nullptr) on_members_changed(*before, *now);
  directory_.sweep();
}

// etcd does not say why a member is gone, so this looks at what its address answers now.
void ClusterMember::log_departure(const membership::Member& member, const View& now) {
  const std::string node =
      fmt::format("{} on {}", printable(member.address), printable(member.host));
  if (peers_.has_stopped(member)) return log_info("{} has left: it was stopped", node);
  if (std::ranges::count(now.members, member.name, &membership::Member::name) > 0)
    return log_warning("{} has left: it has restarted or rejoined, without a stop", node);
  const Status spawned = spawn([this, node, address = member.address] {
    transport::ConnectionPool connections(peers_.connection_options());
    const bool answers = connections.dial(address, {Clock::now() + kShortTimeout}, false).ok();
    const char* cause = "it does not answer, so its process, host or network has stalled";
    if (answers) cause = "it is running, but has not reached etcd in time";
    if (connections.health(address) == transport::Health::kConnectionRefused)
      cause = "nothing listens there, so it has crashed or was killed";
    log_warning("{} has left: {}", node, cause);
  });
  if (!spawned.ok()) log_warning("{} has left, without a stop", node);
}

void ClusterMember::on_members_changed(const View& before, const View& now) {
  for (const membership::Member& member : now.members) {
    if (!before.contains(member.incarnation)) log_info("{} has joined", printable(member.address));
  }
  for (const membership::Member& member : before.members) {
    if (now.contains(member.incarnation)) continue;
    if (member.name != now.self_member().name) log_departure(member, now);
    const StoreLock lock(locked_store_);
    locked_store_.store().leases().end_all_of(member.incarnation);
    locked_store_.wakeup().notify();
  }
}

}  // namespace tiffin::cluster

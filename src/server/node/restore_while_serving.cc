#include "server/node/restore_while_serving.h"

#include "util/log.h"
#include "util/thread.h"

namespace tiffin::node {
namespace {

// Clients of a node that starts sooner than this never see a part of its cache.
constexpr std::chrono::seconds kOpenEarlyAfter{1};

// Opens the server on its own thread, unless it is finished first.
class EarlyOpening {
 public:
  EarlyOpening(Server& server, cluster::ClusterMember* cluster_member, const NodeOptions& options)
      : server_(server), cluster_member_(cluster_member), options_(options) {}

  Status start() {
    TIFFIN_LET(thread, start_thread("tiffin-open", [this] { run(); }));
    thread_ = std::move(thread);
    return {};
  }

  // Must be called without the store's lock. Returns whether the server is open.
  Result<bool> finish() {
    {
      const std::scoped_lock lock(mutex_);
      is_finished_ = true;
    }
    finished_.notify_one();
    if (thread_.joinable()) thread_.join();
    TIFFIN_TRY(opened_);
    return has_begun_;
  }

 private:
  void run() {
    {
      std::unique_lock lock(mutex_);
      if (finished_.wait_for(lock, kOpenEarlyAfter, [&] { return is_finished_; })) return;
    }
    const store::DiskTier::Preview drives = store::DiskTier::preview(options_);
    if (drives.may_have_pinned_blocks) {
      log_info("scanning the drives; they may hold hard-pinned blocks, so clients must wait");
      return;
    }
    // etcd tracks no invalidations for such drives.
    if (cluster_member_ != nullptr && drives.identity.is_new_identity) {
      log_info("scanning the drives; they are new to the cluster, so clients must wait");
      return;
    }
    has_begun_ = true;
    if (cluster_member_ != nullptr) opened_ = cluster_member_->serve_before_join(drives.identity);
    if (opened_.ok()) opened_ = server_.open();
    if (opened_.ok()) log_info("scanning the drives; KV blocks are served, and other calls wait");
  }

  Server& server_;
  cluster::ClusterMember* cluster_member_;
  const NodeOptions& options_;
  std::mutex mutex_;
  ConditionVariable finished_;
  bool is_finished_ = false;
  bool has_begun_ = false;  // This and the next are read only after the thread has ended.
  Status opened_;
  Thread thread_;
};

Status start_disk_tier(LockedStore& locked_store, const NodeOptions& options) {
  const store::LockSharing sharing = locked_store.lock_sharing();
  const StoreLock lock(locked_store);
  TIFFIN_TRY(locked_store.disk().prepare(options, sharing));
  // A member commits its start once etcd has accepted it.
  if (options.network.is_pooled()) return {};
  TIFFIN_TRY(locked_store.disk().commit_start({}, sharing));
  locked_store.serve_named_keys_until(Time::max());
  locked_store.wakeup().notify();
  return {};
}

}  // namespace

Result<bool> restore_while_serving(LockedStore& locked_store, Server& server,
                                   cluster::ClusterMember* cluster_member,
                                   const NodeOptions& options) {
  if (!locked_store.has_disk()) return false;
  EarlyOpening opening(server, cluster_member, options);
  // Without a path, nobody can know the node's address before it has started.
  if (!options.socket_path.empty()) TIFFIN_TRY(opening.start());
  const Status started = start_disk_tier(locked_store, options);
  Result<bool> is_open = opening.finish();
  TIFFIN_TRY(started);
  return is_open;
}

}  // namespace tiffin::node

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
  EarlyOpening(Server& server, const NodeOptions& options) : server_(server), options_(options) {}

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
    if (store::DiskTier::may_have_pinned_blocks(options_)) {
      log_info("scanning the drives; they may hold hard-pinned blocks, so clients must wait");
      return;
    }
    has_begun_ = true;
    opened_ = server_.open();
    if (opened_.ok()) log_info("scanning the drives; KV blocks are served, and other calls wait");
  }

  Server& server_;
  const NodeOptions& options_;
  std::mutex mutex_;
  ConditionVariable finished_;
  bool is_finished_ = false;
  bool has_begun_ = false;  // This and the next are read only after the thread has ended.
  Status opened_;
  Thread thread_;
};

Status start_disk_tier(LockedStore& locked_store, const NodeOptions& options) {
  const store::LockSharing sharing{
      .unlock =
          [&](const std::function<void()>& work) TIFFIN_REQUIRES(store_mutex) {
            locked_store.wakeup().notify();
            const StoreUnlock unlock(locked_store);
            work();
          },
      // The mutex is not fair, so this waits until the event loop has had its turn.
      .yield =
          [&] {
            store_mutex.assert_held();
            if (!locked_store.is_contended()) return;
            locked_store.wakeup().notify();
            locked_store.wait_for_change(Clock::now() + std::chrono::milliseconds(10));
          }};
  const StoreLock lock(locked_store);
  TIFFIN_TRY(locked_store.disk().prepare(options, sharing));
  TIFFIN_TRY(locked_store.disk().commit_start({}, sharing));
  locked_store.serve_named_keys_until(Time::max());
  locked_store.wakeup().notify();
  return {};
}

}  // namespace

Result<bool> restore_while_serving(LockedStore& locked_store, Server& server,
                                   const NodeOptions& options) {
  if (!locked_store.has_disk()) return false;
  EarlyOpening opening(server, options);
  // Without a path, nobody can know the node's address before it has started.
  if (!options.socket_path.empty()) TIFFIN_TRY(opening.start());
  const Status started = start_disk_tier(locked_store, options);
  Result<bool> is_open = opening.finish();
  TIFFIN_TRY(started);
  return is_open;
}

}  // namespace tiffin::node

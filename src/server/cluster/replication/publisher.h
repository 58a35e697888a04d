// Publisher sends this node's location records to the directory nodes in the background.
//
// Changes are sent as they occur. After a view change it also syncs with each directory node: it
// sends BeginSync, scans the store for the records that the node lacks, and marks the last batch
// `synced`. Until then, that node reports this one as a possible replica of every key.
#pragma once

#include <deque>

#include "server/cluster/replication/local_replicas.h"

namespace tiffin::cluster {

class Publisher {
 public:
  // The limit for one directory node. Beyond it, the backlog is dropped and a full sync follows.
  static constexpr std::size_t kMaxBacklog = std::size_t{1} << 19U;

  Publisher(LockedStore& locked_store, Peers& peers, MembershipManager& membership,
            LocalReplicas& local_replicas)
      : locked_store_(locked_store),
        peers_(peers),
        membership_(membership),
        local_replicas_(local_replicas) {}

  Status start() {
    return thread_.start("tiffin-publish", [this] { return run(); });
  }
  void stop() { thread_.stop(); }
  void wake() { thread_.wake(); }
  // Whether this node has synced with every directory node in the current view.
  bool is_synced() const { return synced_view_ == peers_.view()->fingerprint; }

  // Publishes these entries on the calling thread. Those that fail are queued to be sent later.
  void publish_now(const std::vector<DirectoryEntry>& entries, Time deadline);

 private:
  enum class Stage : std::uint8_t { kNew, kNeedsAll, kNeedsNew, kScanned, kSynced };
  struct Outbox {
    std::deque<DirectoryEntry> backlog;
    Stage stage = Stage::kNew;
    bool has_gaps = false;
    bool failed = false;  // A call failed during the current run().
  };

  Time run();
  void switch_to(ViewPtr view);
  Status route_changes();
  void begin_syncs();
  void scan();
  void send(std::size_t min_entries);

  LockedStore& locked_store_;
  Peers& peers_;
  MembershipManager& membership_;
  LocalReplicas& local_replicas_;
  std::atomic<std::uint64_t> synced_view_ = 0;
  ViewPtr view_;
  ViewPtr previous_;
  std::vector<DirectoryEntry> unrouted_;  // Changes that wait for the disk to erase their values.
  std::vector<Outbox> outboxes_;          // By node index.
  Time last_run_;
  Clock::duration retry_after_{};
  PeriodicThread thread_;
};

}  // namespace tiffin::cluster

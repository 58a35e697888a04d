// Publisher sends this node's location records to the directory nodes in the background.
//
// Changes are sent as they occur. After a view change it also syncs with each directory node: it
// sends BeginSync, scans the store for the records that the node lacks, and marks the last batch
// `synced`. Until then, that node reports this one as a possible replica of every key.
#pragma once

#include <deque>

#include "server/cluster/holdings.h"

namespace tiffin::cluster {

class Publisher {
 public:
  // The limit for one directory node. Beyond it, the backlog is dropped and everything is sent
  // again.
  static constexpr std::size_t kMaxBacklog = std::size_t{1} << 19U;

  Publisher(LockedStore& desk, Peers& peers, Membership& membership, Holdings& holdings)
      : desk_(desk), peers_(peers), membership_(membership), holdings_(holdings) {}

  Status start() {
    return chore_.start("tiffin-publish", [this] { return run(); });
  }
  void stop() { chore_.stop(); }
  void wake() { chore_.wake(); }
  // Whether this node has synced with every directory node in the current view.
  bool is_settled() const { return settled_in_ == peers_.view()->fingerprint; }

  // Publishes these entries on the calling thread. Those that fail are queued to be sent later.
  void announce(const std::vector<Entry>& entries, Time until);

 private:
  enum class Stage : std::uint8_t { kNew, kNeedsAll, kNeedsNew, kScanned, kSettled };
  struct Outbox {
    std::deque<Entry> backlog;
    Stage stage = Stage::kNew;
    bool has_gaps = false;
    bool failed = false;  // A call failed during the current run().
  };

  Time run();
  void switch_to(ViewPtr view);
  Status route_changes();
  void begin_with_homes();
  void scan();
  void send(std::size_t at_least);

  LockedStore& desk_;
  Peers& peers_;
  Membership& membership_;
  Holdings& holdings_;
  std::atomic<std::uint64_t> settled_in_ = 0;
  ViewPtr view_;
  ViewPtr previous_;
  std::vector<Outbox> outboxes_;  // By node index.
  Time last_run_;
  Clock::duration retry_after_{};
  Chore chore_;
};

}  // namespace tiffin::cluster

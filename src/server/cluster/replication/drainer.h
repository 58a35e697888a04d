// Drainer moves this node's values to the other nodes, for `tiffin drain` and at shutdown.
#pragma once

#include "server/cluster/replication/replica_sender.h"

namespace tiffin::cluster {

class Drainer {
 public:
  static constexpr std::chrono::seconds kMaxHandOverTime{60};

  explicit Drainer(const ClusterContext& context) : context_(context) {}

  Status start() {
    return thread_.start("tiffin-drain", [this] { return run(); });
  }
  void stop() { thread_.stop(); }

  wire::DrainState set_draining(bool enabled) TIFFIN_REQUIRES(store_mutex);
  // Replaces stop() at shutdown. Moves the hard pins that no local disk can keep, and returns the
  // reason if some remain. Gives up when nothing has moved for `timeout`, or after
  // kMaxHandOverTime.
  Status hand_over(Clock::duration timeout);

 private:
  // Moves the next batch of values that `is_wanted` selects. Returns false at the end of a pass.
  bool move_some(const std::function<bool(const store::Object&)>& is_wanted, MoveMode mode,
                 MoveResult& moved);
  Time run();

  ClusterContext context_;
  wire::DrainState state_ TIFFIN_GUARDED_BY(store_mutex);
  Slot cursor_ = 0;
  MoveResult in_pass_;
  PeriodicThread thread_;
};

}  // namespace tiffin::cluster

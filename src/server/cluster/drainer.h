// Drainer moves this node's values to the other nodes, for `tiffin drain` and at shutdown.
#pragma once

#include "server/cluster/shipping.h"

namespace tiffin::cluster {

class Drainer {
 public:
  static constexpr std::chrono::seconds kLongestHandOver{60};

  explicit Drainer(const Site& site) : site_(site) {}

  Status start() {
    return chore_.start("tiffin-drain", [this] { return run(); });
  }
  void stop() { chore_.stop(); }

  wire::DrainState turn(bool on) TIFFIN_REQUIRES(store_mutex);
  // Replaces stop() at shutdown. Moves the hard pins that no local disk can keep, and returns the
  // reason if some remain. Gives up when nothing has moved for `timeout`, or after
  // kMaxHandOverTime.
  Status hand_over(Clock::duration patience);

 private:
  // Moves the next batch of the values that `is_wanted` selects. Returns false at the end of a
  // pass.
  bool move_some(const std::function<bool(const store::Object&)>& is_wanted, Urgency urgency,
                 Moved& moved);
  Time run();

  Site site_;
  wire::DrainState state_ TIFFIN_GUARDED_BY(store_mutex);
  Slot cursor_ = 0;
  Moved in_pass_;
  Chore chore_;
};

}  // namespace tiffin::cluster

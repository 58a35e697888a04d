// Moves what this node holds to the others. Its state is under the store's lock.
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
  // Before the node stops, in place of stop(): moves the hard pins that no disk here can keep.
  // Gives why some stayed. It ends when nothing has moved for `patience`, and after
  // kLongestHandOver.
  Status hand_over(Clock::duration patience);

 private:
  // Moves the next of the values that `is_wanted` picks. False at the end of a pass.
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

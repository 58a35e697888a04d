// Moves all that this node holds to the others. Its state is under the desk's lock.
#pragma once

#include "cluster/shipping.h"

namespace tiffin::cluster {

class Drainer {
 public:
  explicit Drainer(const Site& site) : site_(site) {}

  Status start() {
    return chore_.start("tiffin-drain", [this] { return run(); });
  }
  void stop() { chore_.stop(); }

  // Needs the desk's lock.
  wire::DrainState turn(bool on);

 private:
  Time run();

  Site site_;
  wire::DrainState state_;
  Slot cursor_ = 0;
  Moved in_pass_;
  Chore chore_;
};

}  // namespace tiffin::cluster

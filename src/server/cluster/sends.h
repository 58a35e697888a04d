// The reads that a node is serving over the network. Under the desk's lock.
//
// A reader has its bytes before the thread that sent them lets go of the values. So room may seem
// taken by a read that, for whoever asks, has ended. A refusal waits for such reads first.
#pragma once

#include <list>
#include <utility>

#include "util/clock.h"

namespace tiffin::cluster {

class Sends {
 public:
  using Ticket = std::list<Time>::const_iterator;

  // The longest wait for one to end, since its reader may really have stalled.
  static constexpr std::chrono::milliseconds kPatience{200};

  Ticket begin() { return began_.insert(began_.end(), Clock::now()); }
  // Once its values are released. True if the node's thread must be woken.
  bool end(Ticket ticket) {
    began_.erase(ticket);
    return std::exchange(awaited_, false);
  }

  bool any() const { return !began_.empty(); }
  // Whether a request that `came` then should wait on for one that began before it.
  bool hold_up(Time came) {
    const bool waits = any() && began_.front() <= came && Clock::now() < came + kPatience;
    awaited_ = awaited_ || waits;
    return waits;
  }

 private:
  std::list<Time> began_;  // Oldest first.
  bool awaited_ = false;
};

}  // namespace tiffin::cluster

// Tracks the reads that the node is serving over the network. The store's lock guards it.
//
// A reader receives its bytes before the sending thread releases the values, so a read that has
// ended for the client may still take up memory. A put waits for such reads before it is refused.
#pragma once

#include <list>
#include <utility>

#include "util/clock.h"

namespace tiffin {

class InflightReads {
 public:
  using Ticket = std::list<Time>::const_iterator;

  // The longest wait for a read to end. It is bounded because the reader may have stalled.
  static constexpr std::chrono::milliseconds kPatience{200};

  Ticket begin() { return began_.insert(began_.end(), Clock::now()); }
  // Call this after releasing the read's values. Returns true if the event loop must be woken.
  bool end(Ticket ticket) {
    began_.erase(ticket);
    return std::exchange(awaited_, false);
  }

  bool any() const { return !began_.empty(); }
  // Whether a request that arrived at the given time should keep waiting for an earlier read.
  bool hold_up(Time came) {
    const bool waits = any() && began_.front() <= came && Clock::now() < came + kPatience;
    awaited_ = awaited_ || waits;
    return waits;
  }

 private:
  std::list<Time> began_;  // Oldest first.
  bool awaited_ = false;
};

}  // namespace tiffin

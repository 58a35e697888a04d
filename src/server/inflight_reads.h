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
  using Handle = std::list<Time>::const_iterator;

  // The longest wait for a read to end. It is bounded because the reader may have stalled.
  static constexpr std::chrono::milliseconds kMaxWait{200};

  Handle begin() { return start_times_.insert(start_times_.end(), Clock::now()); }
  // Call this after releasing the read's values. Returns true if the event loop must be woken.
  bool end(Handle handle) {
    start_times_.erase(handle);
    return std::exchange(has_waiter_, false);
  }

  bool any() const { return !start_times_.empty(); }
  // Whether a request that arrived at the given time should keep waiting for an earlier read.
  bool should_wait(Time arrived_at) {
    const bool waits =
        any() && start_times_.front() <= arrived_at && Clock::now() < arrived_at + kMaxWait;
    has_waiter_ = has_waiter_ || waits;
    return waits;
  }

 private:
  std::list<Time> start_times_;  // Oldest first.
  bool has_waiter_ = false;
};

}  // namespace tiffin

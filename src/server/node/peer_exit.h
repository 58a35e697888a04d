// Detects when the process at the other end of a Unix socket has finished exiting.
//
// A dying process closes its socket before its GPU context is torn down, so its GPU may still be
// writing into the arena when the node sees the hang-up.
#pragma once

#include "util/clock.h"
#include "util/fd.h"

namespace tiffin::node {

class PeerExit {
 public:
  // If the kernel provides no pidfd, the process counts as gone after this delay. That is the case
  // before Linux 5.3, and before 6.5 for a process in another PID namespace.
  static constexpr std::chrono::seconds kFallbackDelay{10};

  explicit PeerExit(const Fd& socket);
  bool has_happened(Time now) const;

 private:
  Fd process_;
  Time assumed_at_;  // Used only if `process_` is invalid.
};

}  // namespace tiffin::node

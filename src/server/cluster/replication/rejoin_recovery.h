// Recovery of a node that rejoins: it applies the writes and invalidations that it missed while it
// was offline. A value that was certainly removed or replaced is deleted. A value that only may
// have been is suspect: it is hidden if it has a hard pin, and deleted otherwise.
#pragma once

#include "server/cluster/replication/context.h"

namespace tiffin::cluster {

// Counts the objects that recovery has taken out of service.
struct RecoveryCounts {
  void log() const;

  std::uint64_t replaced = 0;
  std::uint64_t dropped = 0;
  std::uint64_t hidden = 0;
};

// Applies the record's invalidated namespaces and `all_suspect`. Runs before other nodes can read
// from this one.
RecoveryCounts apply_invalidations(const ClusterContext& context,
                                   const membership::NodeRecord& record);

// Deletes or hides the named keys that may have changed, and then lets the node serve the rest.
// Adds to `counts`, even if it fails and has to be repeated.
Status recover(const ClusterContext& context, const MembershipManager::Recovery& recovery,
               RecoveryCounts& counts);

}  // namespace tiffin::cluster

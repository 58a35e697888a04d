// Tells a node that etcd has removed it, if that node may not know of this one.
//
// Members that cannot reach etcd keep each other's membership leases alive. A node that joins
// meanwhile is in none of their views, so no promise of theirs covers it, and both sides would
// serve named keys. The notice ends their leases. It cannot reach a partitioned node, which is an
// exception in docs/operations/consistency.md.
#pragma once

#include "server/cluster/common/peers.h"

namespace tiffin::cluster {

struct RemovalNotice {
  static constexpr Type kType{190};
  using Reply = wire::NumberReply;
  Envelope envelope;
  TIFFIN_FIELDS(self.envelope)
};

// Call this before installing a view of `snapshot` in which this node is `incarnation`. `before` is
// the current view, or null. Waits up to kShortTimeout / 2 for the replies.
void send_removal_notices(Peers& peers, const membership::Snapshot& snapshot,
                          std::uint64_t incarnation, const View* before);

}  // namespace tiffin::cluster

// ClusterContext bundles references to the components that every cluster operation uses.
#pragma once

#include "server/cluster/absentees.h"
#include "server/cluster/publisher.h"

namespace tiffin::cluster {

struct Site {
  // Named keys are served only under a valid membership lease. Blocks are immutable and need none.
  Status check_fence(const Scope& scope) const {
    return scope.kind == KeyKind::kNamed ? membership.check_fence() : Status();
  }
  // Must be called at the start of each attempt to put or remove.
  Status prepare_to_write(const View& view, const Scope& scope) const {
    TIFFIN_TRY(check_fence(scope));
    return scope.kind == KeyKind::kNamed ? absentees.warn(view) : Status();
  }

  LockedStore& desk;
  Peers& peers;
  Membership& membership;
  Absentees& absentees;
  Holdings& holdings;
  Publisher& publisher;
};

}  // namespace tiffin::cluster

#pragma once

#include "server/cluster/absentees.h"
#include "server/cluster/publisher.h"

namespace tiffin::cluster {

// The parts of a member that all of its work goes through.
struct Site {
  // Named keys need this node's word to count. Blocks do not.
  Status check_fence(const Scope& scope) const {
    return scope.kind == KeyKind::kNamed ? membership.check_fence() : Status();
  }
  // Comes first in each attempt to put or remove.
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

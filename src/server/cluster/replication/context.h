// ClusterContext bundles references to the components that every cluster operation uses.
#pragma once

#include "server/cluster/membership/missed_write_log.h"
#include "server/cluster/replication/publisher.h"

namespace tiffin::cluster {

struct ClusterContext {
  store::Store& store() const TIFFIN_REQUIRES(store_mutex) { return locked_store.store(); }
  const store::ObjectTable& objects() const TIFFIN_REQUIRES(store_mutex) {
    return store().objects();
  }
  // Named keys are served only under a valid membership lease. Blocks are immutable and need none.
  Status check_fence(const Scope& scope) const {
    return scope.kind == KeyKind::kNamed ? membership.check_fence() : Status();
  }
  // Must be called at the start of each attempt to put or remove.
  Status prepare_to_write(const View& view, const Scope& scope) const {
    TIFFIN_TRY(check_fence(scope));
    return scope.kind == KeyKind::kNamed ? missed_writes.register_as_writer(view) : Status();
  }

  LockedStore& locked_store;
  Peers& peers;
  MembershipManager& membership;
  MissedWriteLog& missed_writes;
  LocalReplicas& local_replicas;
  Publisher& publisher;
};

}  // namespace tiffin::cluster

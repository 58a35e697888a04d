// Lets a node serve KV blocks to its own clients while it restores its drives, before it joins.
//
// The node is offline then, so an invalidation does not reach it. But a member lists the namespace
// in each offline node's record before the invalidation takes effect. So if a read of the record
// starts after a call has begun and lacks the namespace, that call can miss no invalidation that
// has returned.
#pragma once

#include "server/locked_store.h"
#include "server/membership/membership_store.h"
#include "util/periodic_thread.h"

namespace tiffin::cluster {

class InvalidationCheck {
 public:
  InvalidationCheck(LockedStore& locked_store,
                    std::shared_ptr<membership::MembershipStore> membership_store,
                    NetworkOptions options);

  Status start(store::DiskIdentity disk_identity);
  void stop() { thread_.stop(); }

  // Returns once the namespace's blocks are known to be valid. If it was invalidated, or etcd
  // cannot show that it was not, that is when the node has joined and dropped what is not.
  Status await_valid(std::string_view namespace_name, Time deadline);

 private:
  Time run();
  // Reads etcd, and returns this node's record. It is `all_suspect` if it cannot be trusted.
  Result<membership::NodeRecord> read_record();

  LockedStore& locked_store_;
  const std::shared_ptr<membership::MembershipStore> membership_store_;
  const NetworkOptions options_;

  // Only the thread uses these three.
  store::DiskIdentity disk_identity_;
  std::optional<membership::Snapshot> snapshot_;
  Time next_read_;

  // The reads are numbered from 1. Concurrent calls share one.
  std::uint64_t started_read_ TIFFIN_GUARDED_BY(store_mutex) = 0;
  std::uint64_t finished_read_ TIFFIN_GUARDED_BY(store_mutex) = 0;
  std::uint64_t wanted_read_ TIFFIN_GUARDED_BY(store_mutex) = 0;
  // What any read has shown, since a rollback of etcd could take it out of the record again.
  membership::NodeRecord seen_ TIFFIN_GUARDED_BY(store_mutex);
  PeriodicThread thread_;
};

}  // namespace tiffin::cluster

// MissedWriteLog tracks this node's writes for the nodes that are offline. Thread-safe.
//
// Invariant: before a write takes effect, each offline node's record lets that node find out about
// it, or shows that the list of writes is incomplete. Writes go to an in-memory log, and the record
// holds only a position in it, so only the first write needs etcd. A flush or a shutdown copies the
// logged writes into the records, where they survive this node.
#pragma once

#include <deque>

#include "server/cluster/membership/membership_manager.h"

namespace tiffin::cluster {

class MissedWriteLog {
 public:
  static constexpr std::size_t kMaxLoggedWrites = std::size_t{1} << 19U;
  // Limits for one node record.
  static constexpr std::size_t kMaxWriters = 64;
  static constexpr std::size_t kMaxSavedKeys = 2048;

  MissedWriteLog(Peers& peers, MembershipManager& membership);

  // Lists this node as a writer in the offline nodes' records. Call it before each attempt to write
  // named keys.
  Status register_as_writer(const View& view);
  // Call this just before the writes take effect. If it fails, the attempt must be repeated.
  Status log_writes(const View& view, std::span<const LoggedWrite> writes);
  Status record_invalidation(const View& view, const NamespaceSet& namespaces);
  // Copies the log into the records, best effort. Writes that are not copied are lost with this
  // node, and the offline nodes then treat their named keys as suspect.
  void save_log();

 private:
  // Returns whether it changed the record.
  using Change = std::function<bool(membership::NodeRecord&)>;

  Status update_offline_records(const View& view, const Change& change);
  bool add_writer(const View& view, membership::NodeRecord& record);
  bool move_log_into(const View& view, membership::NodeRecord& record);
  Result<LogPage> read(const ReadLog& request);

  // These two require `mutex_`. Each incarnation starts with an empty log.
  Status open_log(const View& view);
  void append(std::span<const LoggedWrite> writes);

  Peers& peers_;
  MembershipManager& membership_;
  Mutex update_mutex_;
  std::atomic<bool> has_unsaved_writes_ = false;

  std::mutex mutex_;  // Guards the state below.
  std::uint64_t incarnation_ = 0;
  std::uint64_t first_position_ = 0;
  std::deque<LoggedWrite> log_;
};

}  // namespace tiffin::cluster

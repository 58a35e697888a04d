// This node's share of the directory, which records where the replicas of each key are.
// Thread-safe.
//
// - A location record may outlive its value, so it is only a hint.
// - A member is synced once it has published all its keys to this node in the current view. This
//   share then records every named (mutable) key that the member stores or has claimed, which means
//   announced before storing it. Any other member may have any key, so lookups return those too.
// - The records of named keys remain after their replica node leaves, until the key is written.
//   They prove to a node that rejoins that its value is still current.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "server/cluster/common/view.h"
#include "server/cluster/directory/record_table.h"
#include "util/clock.h"

namespace tiffin::cluster {

class Directory {
 public:
  static constexpr std::size_t kMaxWatches = std::size_t{1} << 18U;
  static constexpr std::chrono::seconds kWatchTtl{5};
  static constexpr std::chrono::hours kOfflineRecordTtl{24};
  // A lookup with `watch` set watches its digests for kWatchTtl. This is called once when a replica
  // of one is published, with the mutex held. `watcher` is the asking node's incarnation.
  using OnWatched = std::function<void(std::uint64_t watcher, const Digest&)>;

  // A member whose records do not fit in `max_records` counts as not synced.
  Directory(std::size_t max_records, OnWatched on_watched)
      : max_records_(max_records), on_watched_(std::move(on_watched)) {}

  // sweep() drops the records of nodes that have left, except as described above, and of keys that
  // now have other directory nodes. Those miss later writes, and would pass as current if the keys
  // moved back. So call these from one thread, with a sweep() between any two views.
  void set_view(ViewPtr view);
  void sweep();

  Result<DirectoryLookupReply> lookup(const DirectoryLookup& request);
  // Replies 1 if the sender's records from the previous view are complete, so that it need only
  // publish the keys that have moved here, and 0 if it must publish all.
  Result<wire::NumberReply> begin_sync(const BeginSync& request);
  // The reply's number is unused.
  Result<wire::NumberReply> publish(const PublishEntries& request);
  Result<wire::Outcomes> confirm(const ConfirmUnchanged& request);

  std::size_t record_count();
  std::size_t unsynced_count();

 private:
  using Record = RecordTable::Record;
  struct SyncState {
    bool synced = false;
    bool was_synced = false;  // In the previous view.
    bool overflowed = false;
  };
  struct Watch {
    std::uint64_t watcher;
    Time expiry;
  };

  Result<NodeIndex> sender_of(const Envelope& envelope) const;
  void apply(NodeIndex replica, std::span<const DirectoryEntry> entries);
  void apply(NodeIndex replica, const DirectoryEntry& entry);
  void watch(std::uint64_t watcher, const Digest& digest, Time now);
  bool is_obsolete(const Record& record) const;

  const std::size_t max_records_;
  const OnWatched on_watched_;
  std::mutex mutex_;  // Guards the state below.
  ViewPtr view_;
  std::uint64_t previous_fingerprint_ = 0;  // Identifies the previous view, for begin_sync().
  std::vector<SyncState> sync_states_;      // By node index.
  // The incarnations that have left, each with its name and the time when its records expire.
  std::map<std::uint64_t, std::pair<std::string, Time>> offline_;
  RecordTable records_;
  std::unordered_multimap<Digest, Watch, Digest::Hash> watches_;
  Time watches_pruned_at_;
};

}  // namespace tiffin::cluster

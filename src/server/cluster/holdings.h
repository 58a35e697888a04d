// LocalReplicas is the cluster's side of this node's store. It keeps each value's directory entry,
// locks the keys that are being written, and serves ReplicaStat and DeleteOlder.
#pragma once

#include <thread>
#include <unordered_map>
#include <unordered_set>

#include "server/cluster/membership.h"

namespace tiffin::cluster {

using store::Slot;

class Holdings {
 public:
  // The exclusive right to store some keys: no other put or incoming replica of them runs on this
  // node meanwhile. It must be created and destroyed under the store's lock.
  class Turn {
   public:
    Turn(Holdings& holdings, const Scope& scope) : holdings_(holdings), scope_(scope) {}
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() TIFFIN_REQUIRES(store_mutex);

    // Locks the key, which no other KeyLock may hold, and returns the claim for the reserved slot.
    Entry add(Slot slot, const Digest& digest, std::string_view key) TIFFIN_REQUIRES(store_mutex);
    // Whether a concurrent DeleteOlder covered the claimed version, which must then not be stored.
    bool is_doomed(const Digest& digest) const TIFFIN_REQUIRES(store_mutex) {
      return holdings_.pending_.at(digest).doomed;
    }

   private:
    Holdings& holdings_;
    Scope scope_;
    std::vector<std::pair<Entry, std::string_view>> claims_;
  };

  Holdings(LockedStore& desk, Peers& peers, Membership& membership,
           std::function<void()> on_change);

  // Assigns directory entries to the values that are already stored. Call it before serving.
  void take_stock();

  // Takes the store's lock and visits the next range of live slots. Returns false after the last.
  template <class Visit>
  bool scan(Slot& cursor, const Visit& visit) {
    constexpr Slot kStretch = 1024;
    if (cursor > 0) std::this_thread::yield();
    const StoreLock lock(desk_);
    for (const Slot end = cursor + kStretch; cursor < end; ++cursor) {
      if (desk_.objects().is_live(cursor)) visit(cursor);
    }
    return cursor <= desk_.objects().highest_slot();
  }

  Status await_turn(std::span<const Digest> digests, Time until) TIFFIN_REQUIRES(store_mutex);
  // Gives a reserved slot its digest and a new sequence number.
  Entry enter(Slot slot, const Digest& digest) TIFFIN_REQUIRES(store_mutex);
  Entry entry_of(Slot slot) TIFFIN_REQUIRES(store_mutex);
  Facts facts_of(Slot slot) TIFFIN_REQUIRES(store_mutex);
  Cargo cargo_of(Slot slot) TIFFIN_REQUIRES(store_mutex);
  // Returns a version above `seen` and above every earlier result.
  std::uint64_t next_version(std::uint64_t seen) TIFFIN_REQUIRES(store_mutex);

  // The queue of entries that have not been sent to the directory nodes yet.
  void queue(const Entry& entry) TIFFIN_REQUIRES(store_mutex);
  bool has_changes() const TIFFIN_REQUIRES(store_mutex) { return !changes_.empty(); }
  std::vector<Entry> take_changes() TIFFIN_REQUIRES(store_mutex) {
    return std::exchange(changes_, {});
  }

  // The keys that are being moved to other nodes.
  std::unordered_set<Digest, Digest::Hash> leaving TIFFIN_GUARDED_BY(store_mutex);
  bool draining TIFFIN_GUARDED_BY(store_mutex) = false;

 private:
  static constexpr std::size_t kMaxChanges = std::size_t{1} << 20U;

  struct Mark {
    Digest digest;
    std::uint64_t ticket = 0;
  };
  struct Pending {
    std::uint64_t version = 0;
    bool doomed = false;
  };

  Result<Findings> probe(const Probe& request);
  Result<wire::Outcomes> drop(const Drop& request);

  LockedStore& desk_;
  Peers& peers_;
  Membership& membership_;
  std::function<void()> on_change_;
  ChunkedArray<Mark> marks_ TIFFIN_GUARDED_BY(store_mutex);
  std::unordered_map<Digest, Pending, Digest::Hash> pending_ TIFFIN_GUARDED_BY(store_mutex);
  std::vector<Entry> changes_ TIFFIN_GUARDED_BY(store_mutex);
  std::uint64_t last_ticket_ TIFFIN_GUARDED_BY(store_mutex) = 0;
  std::uint64_t last_version_ TIFFIN_GUARDED_BY(store_mutex) = 0;
};

}  // namespace tiffin::cluster

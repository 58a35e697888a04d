// LocalReplicas is the cluster's side of this node's store. It keeps each value's directory entry,
// locks the keys that are being written, and serves ReplicaStat and DeleteOlder.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "server/cluster/membership/membership_manager.h"
#include "util/blocking.h"

namespace tiffin::cluster {

using store::Slot;

class LocalReplicas {
 public:
  // The exclusive right to store some keys: no other put or incoming replica of them runs on this
  // node meanwhile. It must be created and destroyed under the store's lock.
  class KeyLock {
   public:
    KeyLock(LocalReplicas& local_replicas, const Scope& scope)
        : local_replicas_(local_replicas), scope_(scope) {}
    KeyLock(const KeyLock&) = delete;
    KeyLock& operator=(const KeyLock&) = delete;
    ~KeyLock() TIFFIN_REQUIRES(store_mutex);

    // Locks the key, which no other KeyLock may hold, and returns the claim for the reserved slot.
    DirectoryEntry add(Slot slot, const Digest& digest, std::string_view key)
        TIFFIN_REQUIRES(store_mutex);
    // Whether a concurrent DeleteOlder covered the claimed version, which must then not be stored.
    bool is_superseded(const Digest& digest) const TIFFIN_REQUIRES(store_mutex) {
      return local_replicas_.pending_.at(digest).superseded;
    }

   private:
    LocalReplicas& local_replicas_;
    Scope scope_;
    std::vector<std::pair<DirectoryEntry, std::string_view>> claims_;
  };

  // Delays the deletion of new values until their older versions are deleted. A put that finds no
  // value may choose a low version, which a DeleteOlder that is still in flight would then cover.
  // The destructor takes the store's lock.
  class OverwriteGuard {
   public:
    explicit OverwriteGuard(LocalReplicas& local_replicas) : local_replicas_(local_replicas) {}
    OverwriteGuard(const OverwriteGuard&) = delete;
    OverwriteGuard& operator=(const OverwriteGuard&) = delete;
    ~OverwriteGuard();

    void add(const Digest& digest, std::uint64_t version) TIFFIN_REQUIRES(store_mutex);

   private:
    LocalReplicas& local_replicas_;
    std::vector<std::pair<Digest, std::uint64_t>> values_;
  };

  LocalReplicas(LockedStore& locked_store, Peers& peers, MembershipManager& membership,
                std::function<void()> on_change);

  // Assigns directory entries to the values that are already stored. Call it before joining.
  void initialize();

  // Takes the store's lock and visits the next range of live slots. Returns false after the last.
  template <class Visit>
  bool scan(Slot& cursor, const Visit& visit, bool includes_hidden = false) {
    constexpr Slot kSlotsPerStep = 1024;
    if (cursor > 0) yield();
    const StoreLock lock(locked_store_);
    const store::ObjectTable& objects = locked_store_.objects();
    for (const Slot end = cursor + kSlotsPerStep; cursor < end; ++cursor) {
      if (includes_hidden ? objects.is_stored(cursor) && !objects.is_invalidated(cursor)
                          : objects.is_live(cursor))
        visit(cursor);
    }
    return cursor <= objects.highest_slot();
  }

  Status await_unlocked(std::span<const Digest> digests, Time deadline)
      TIFFIN_REQUIRES(store_mutex);
  // Gives a reserved slot its digest and a new sequence number.
  DirectoryEntry assign_entry(Slot slot, const Digest& digest) TIFFIN_REQUIRES(store_mutex);
  DirectoryEntry entry_of(Slot slot) TIFFIN_REQUIRES(store_mutex);
  ValueMeta meta_of(Slot slot) TIFFIN_REQUIRES(store_mutex);
  ObjectDescriptor descriptor_of(Slot slot) TIFFIN_REQUIRES(store_mutex);
  // Returns a version above `seen`, every earlier result and every value stored here.
  std::uint64_t next_version(std::uint64_t seen) TIFFIN_REQUIRES(store_mutex);

  // The queue of entries that have not been sent to the directory nodes yet.
  void queue(const DirectoryEntry& entry) TIFFIN_REQUIRES(store_mutex);
  bool has_changes() const TIFFIN_REQUIRES(store_mutex) { return !changes_.empty(); }
  std::vector<DirectoryEntry> take_changes() TIFFIN_REQUIRES(store_mutex) {
    return std::exchange(changes_, {});
  }

  // The keys that are being moved to other nodes.
  std::unordered_set<Digest, Digest::Hash> moving_out TIFFIN_GUARDED_BY(store_mutex);
  // The namespaces whose last invalidation here was one that this node had missed.
  std::set<NamespaceSet> missed_invalidations TIFFIN_GUARDED_BY(store_mutex);
  bool draining TIFFIN_GUARDED_BY(store_mutex) = false;
  // Set once a node without a disk has begun to hand over its hard pins. It could lose a new one.
  bool refuses_hard_pins TIFFIN_GUARDED_BY(store_mutex) = false;
  bool refuses(Pin pin) const TIFFIN_REQUIRES(store_mutex) {
    return refuses_hard_pins && pin == Pin::kHard;
  }

 private:
  static constexpr std::size_t kMaxChanges = std::size_t{1} << 20U;

  struct SlotInfo {
    Digest digest;
    std::uint64_t sequence = 0;
  };
  struct Pending {
    std::uint64_t version = 0;
    bool superseded = false;
  };

  void advance_version(std::uint64_t seen) TIFFIN_REQUIRES(store_mutex);
  Result<ReplicaStatReply> handle_stat(const ReplicaStat& request);
  Result<wire::Outcomes> handle_delete(const DeleteOlder& request);
  bool is_guarded(const Digest& digest, std::uint64_t version_limit) const
      TIFFIN_REQUIRES(store_mutex);

  LockedStore& locked_store_;
  Peers& peers_;
  MembershipManager& membership_;
  std::function<void()> on_change_;
  ChunkedArray<SlotInfo> slot_info_ TIFFIN_GUARDED_BY(store_mutex);
  std::unordered_map<Digest, Pending, Digest::Hash> pending_ TIFFIN_GUARDED_BY(store_mutex);
  // The versions that an OverwriteGuard holds.
  std::unordered_multimap<Digest, std::uint64_t, Digest::Hash> guarded_
      TIFFIN_GUARDED_BY(store_mutex);
  std::vector<DirectoryEntry> changes_ TIFFIN_GUARDED_BY(store_mutex);
  std::uint64_t last_sequence_ TIFFIN_GUARDED_BY(store_mutex) = 0;
  std::uint64_t last_version_ TIFFIN_GUARDED_BY(store_mutex) = 0;
};

}  // namespace tiffin::cluster

#include "server/cluster/replication/rejoin_recovery.h"

#include <unordered_map>

#include "util/log.h"

namespace tiffin::cluster {
namespace {

// What happened to a local value while this node was offline.
enum class Freshness : std::uint8_t {
  kCurrent,   // Nothing.
  kSuspect,   // Its key may have been written.
  kObsolete,  // It was certainly removed, overwritten or invalidated.
};

// The writes that this node missed, collected from its node record and the writers' logs.
class MissedHistory {
 public:
  static Result<MissedHistory> gather(const ClusterContext& context, const View& view,
                                      const membership::NodeRecord& record) {
    MissedHistory history;
    history.is_complete_ = !record.has_unlisted_writes && !record.ran_outside_cluster;
    if (!record.missed) return history;
    // The node record lists keys without their versions, so these writes have version 0.
    for (const std::uint64_t digest : record.missed->written) history.add({.digest = digest});
    for (const std::uint64_t digest : record.missed->replaced)
      history.add({.digest = digest, .replaces = true});
    for (const auto& [writer, position] : record.missed->writers)
      TIFFIN_TRY(history.read_log(context, view, writer, position));
    return history;
  }

  bool has_invalidated(std::string_view ns) const {
    return std::ranges::any_of(NamespaceSet::all_containing(ns), [&](const NamespaceSet& set) {
      return writes_.contains(digest_of(set).low);
    });
  }

  // For a value whose namespace has not been invalidated.
  Freshness classify(const DirectoryEntry& entry) const {
    if (!entry.named) return Freshness::kCurrent;  // Blocks are immutable.
    const auto found = writes_.find(entry.digest.low);
    if (found != writes_.end() && found->second.replaces) return Freshness::kObsolete;
    // A logged write with this value's own version is the put that created it, so it is harmless.
    const bool is_untouched = found == writes_.end() || found->second.version == entry.meta.version;
    return is_untouched && is_complete_ ? Freshness::kCurrent : Freshness::kSuspect;
  }

 private:
  // Adds `writer`'s log from `position`, one page at a time. The history is incomplete if the
  // writer has left the membership, or if its log no longer reaches back to `position`.
  Status read_log(const ClusterContext& context, const View& view, std::uint64_t writer,
                  std::uint64_t position) {
    const std::optional<NodeIndex> node_index = view.index_of(writer);
    if (!node_index) {
      is_complete_ = false;
      return {};
    }
    while (true) {
      TIFFIN_LET(page, context.peers.call(view, *node_index, ReadLog{.position = position},
                                          {Clock::now() + kShortTimeout}));
      if (!page.is_retained) break;
      for (const LoggedWrite& write : page.writes) add(write);
      if (page.writes.size() < wire::kMaxListItems) return {};
      position += page.writes.size();
    }
    is_complete_ = false;
    return {};
  }

  // Merges all writes of one key. If their versions differ, the result is 0, so that the key does
  // not count as untouched whichever of those versions the local value has.
  void add(const LoggedWrite& write) {
    LoggedWrite& merged = writes_.try_emplace(write.digest, write).first->second;
    merged.replaces = merged.replaces || write.replaces;
    if (merged.version != write.version) merged.version = 0;
  }

  std::unordered_map<std::uint64_t, LoggedWrite> writes_;
  bool is_complete_ = true;
};

// Changes a state from kSuspect to kCurrent if a directory node still has the location record of
// that version. One such record is enough, because a write deletes it on both directory nodes.
Status confirm_with_directory(const ClusterContext& context, const View& view,
                              std::span<const DirectoryEntry> entries,
                              std::span<Freshness> states) {
  KeysByNode by_node;
  for (std::size_t index = 0; index < entries.size(); ++index) {
    if (states[index] != Freshness::kSuspect) continue;
    for (const NodeIndex directory_node : view.directory_nodes(entries[index].digest))
      by_node[directory_node].push_back(index);
  }
  std::mutex mutex;
  return fan_out(by_node, [&](NodeIndex directory_node, const KeyIndices& indices) -> Status {
    ConfirmUnchanged request;
    for (const std::size_t index : indices) request.entries.push_back(entries[index]);
    TIFFIN_LET(outcomes,
               context.peers.call_per_key(view, directory_node, std::move(request), indices.size(),
                                          {Clock::now() + kShortTimeout}));
    const std::scoped_lock lock(mutex);
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (outcomes[i] == Outcome::kYes) states[indices[i]] = Freshness::kCurrent;
    }
    return {};
  });
}

void delete_or_hide(const ClusterContext& context, Slot slot, Freshness freshness,
                    RecoveryCounts& counts) TIFFIN_REQUIRES(store_mutex) {
  if (freshness == Freshness::kSuspect && context.objects()[slot].pin == Pin::kHard) {
    context.store().hide(slot);
    ++counts.hidden;
  } else {
    context.store().unlink(slot, store::RemovalReason::kStale);
    ++(freshness == Freshness::kObsolete ? counts.replaced : counts.dropped);
  }
}

Status apply_missed_writes(const ClusterContext& context, const View& view,
                           const membership::NodeRecord& record, RecoveryCounts& counts) {
  TIFFIN_LET(history, MissedHistory::gather(context, view, record));
  Slot cursor = 0;
  for (bool more = true; more;) {
    if (context.locked_store.is_stopping()) return stopping_error();
    std::vector<Slot> slots;
    std::vector<DirectoryEntry> entries;
    std::vector<Freshness> states;
    store::NamespaceId ns = store::kNoNamespace;
    bool is_invalidated = false;
    more = context.local_replicas.scan(cursor, [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
      const store::ObjectTable& objects = context.objects();
      // Neighbouring slots often share a namespace, so hash its name only when it changes.
      if (objects[slot].namespace_id != ns) {
        ns = objects[slot].namespace_id;
        is_invalidated = history.has_invalidated(objects.namespace_of(slot));
      }
      slots.push_back(slot);
      entries.push_back(context.local_replicas.entry_of(slot));
      states.push_back(is_invalidated ? Freshness::kObsolete : history.classify(entries.back()));
    });
    // A location record proves nothing about disks that have since run outside the cluster.
    if (!record.ran_outside_cluster)
      TIFFIN_TRY(confirm_with_directory(context, view, entries, states));
    const StoreLock lock(context.locked_store);
    // The store was unlocked since the scan, so a slot may hold another value by now. Each value
    // gets a new sequence number, so an equal one shows that the value is the one classified.
    for (std::size_t i = 0; i < slots.size(); ++i) {
      if (states[i] != Freshness::kCurrent && context.objects().is_live(slots[i]) &&
          context.local_replicas.entry_of(slots[i]).sequence == entries[i].sequence) {
        delete_or_hide(context, slots[i], states[i], counts);
      }
    }
  }
  return {};
}

// Checks that all responsive members share this view, with an empty request that a member rejects
// if its view differs. A member that has detected a rollback of etcd marks this node's record
// `all_suspect` before it adds the node to its view. So once the views agree, finish_recovery()
// finds any such mark.
Status check_same_view(const ClusterContext& context, const View& view) {
  return fan_out(all_members(view), [&](NodeIndex node_index) -> Status {
    const auto response =
        context.peers.call(view, node_index, ConfirmUnchanged{}, {Clock::now() + kShortTimeout});
    return response.ok() || !context.peers.is_healthy(view, node_index) ? Status()
                                                                        : response.error();
  });
}

bool may_have_missed_salt(const membership::NodeRecord& record) {
  return record.all_suspect || record.recreated ||
         std::ranges::count(record.invalidated_namespaces, NamespaceSet::Kind::kSalt,
                            &NamespaceSet::kind) > 0;
}

}  // namespace

void RecoveryCounts::log() const {
  if (replaced > 0) {
    log_warning("{} objects are dropped: they were removed or replaced while this node was offline",
                replaced);
  }
  if (dropped > 0) {
    log_warning("{} objects are dropped: they may have changed while this node was offline",
                dropped);
  }
  if (hidden > 0) {
    log_warning(
        "{} hard pins are hidden: they may have changed while this node was offline. "
        "Restore or discard them with `tiffin hidden`",
        hidden);
  }
}

RecoveryCounts apply_invalidations(const ClusterContext& context,
                                   const membership::NodeRecord& record) {
  RecoveryCounts counts;
  {
    const StoreLock lock(context.locked_store);
    if (const auto& missed = record.invalidated_namespaces; !missed.empty())
      context.local_replicas.missed_invalidations = {missed.begin(), missed.end()};
    for (const NamespaceSet& ns : record.invalidated_namespaces)
      counts.replaced += context.store().invalidate(ns);
  }
  const auto treat_as_suspect = [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
    delete_or_hide(context, slot, Freshness::kSuspect, counts);
  };
  // With `all_suspect` the node may have missed anything, even an invalidation of its blocks.
  if (record.all_suspect) {
    Slot cursor = 0;
    for (bool more = true; more;) more = context.local_replicas.scan(cursor, treat_as_suspect);
  }
  // Blocks are immutable, so the remaining ones can be served now. Named keys wait for recover().
  const StoreLock lock(context.locked_store);
  context.locked_store.mark_blocks_valid();
  context.locked_store.wakeup().notify();
  return counts;
}

Status recover(const ClusterContext& context, const MembershipManager::Recovery& recovery,
               RecoveryCounts& counts) {
  const ViewPtr view = context.peers.view();
  if (view->self_member().incarnation != recovery.incarnation) return view_mismatch();
  if (Clock::now() < recovery.view_deadline) TIFFIN_TRY(check_same_view(context, *view));
  if (recovery.record.may_have_missed_writes() && !recovery.record.all_suspect)
    TIFFIN_TRY(apply_missed_writes(context, *view, recovery.record, counts));
  // finish_recovery() clears the missed writes from the node record. The deletions must be on disk
  // first, or a crash would bring the values back with nothing to show that they are obsolete.
  StoreLock lock(context.locked_store);
  context.locked_store.wakeup().notify();
  TIFFIN_TRY(context.locked_store.wait_for_erasures(Clock::now() + kDiskTimeout));
  // A salt that was forgotten meanwhile must not stay readable on the drives. A drive that cannot
  // be zeroed does not keep the node out of the cluster, and the next flush tries again.
  if (may_have_missed_salt(recovery.record)) {
    store::DiskTier& disk = context.store().disk();
    disk.on_remove();
    const Status zeroed = context.locked_store.wait_for_disk(
        Clock::now() + kDiskTimeout, [&](const auto& done) { disk.zero_removed(done); });
    if (context.locked_store.is_stopping()) return stopping_error();
    if (!zeroed.ok())
      log_warning("forgotten values may remain on disk: {}", zeroed.error().message);
  }
  lock.unlock();
  return context.membership.finish_recovery(recovery);
}

}  // namespace tiffin::cluster

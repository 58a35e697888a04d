#include "server/cluster/operations/put_coordinator.h"

#include <algorithm>

#include "server/cluster/directory/location_query.h"
#include "server/cluster/replication/replica_sender.h"

namespace tiffin::cluster {
namespace {

Error rejoined_error() {
  return {Code::kUnavailable, "this node has rejoined the cluster during the put; try again"};
}

class PutCoordinator {
 public:
  PutCoordinator(const ClusterContext& context, const PendingPut& put, TimeBudget& budget)
      : context_(context),
        put_(put),
        budget_(budget),
        overwrite_guard_(context.local_replicas),
        keys_{{put.ns, put.kind}, {}},
        outcomes_(put.slots.size(), Outcome::kNo),
        replaces_(put.slots.size()),
        replaces_durable_pin_(put.slots.size()) {
    StoreLock lock(context.locked_store);
    for (const Slot slot : put.slots) key_storage_.push_back(context.objects().key_of(slot));
    lock.unlock();
    keys_.keys.assign(key_storage_.begin(), key_storage_.end());
    digests_ = digests_of(keys_.scope, keys_.keys);
  }

  Result<wire::Outcomes> run(const PutHooks& hooks) {
    const auto attempt = [&](const View& view) {
      return put_.kind == KeyKind::kNamed ? claim_and_store(view) : store_blocks();
    };
    // Before its first view, a node accepts only blocks, with one replica and no hard pin.
    const Status stored = context_.peers.view()
                              ? context_.peers.retry_until(budget_.deadline(), attempt)
                              : store_blocks();
    if (!stored.ok()) {
      const StoreLock lock(context_.locked_store);
      for (const Slot slot : put_.slots) context_.store().abort(slot);
      return stored.error();
    }
    TIFFIN_TRY(discarded_);
    hooks.on_stored(digests_);  // Wakes the clients that wait for these keys.
    const Status copied = replicate();
    const Status replaced = delete_older_versions();
    if (view_to_log_in_) static_cast<void>(log_durable_replacements());
    if (!copied.ok() && !put_.overwrite) roll_back();
    // Anti-entropy then creates the missing replicas and deletes the older versions.
    if (!copied.ok() || !replaced.ok()) hooks.on_unfinished();
    TIFFIN_TRY(copied);
    TIFFIN_TRY(replaced);
    TIFFIN_TRY(erased_);
    return wire::Outcomes{outcomes_};
  }

 private:
  Status store_blocks() {
    StoreLock lock(context_.locked_store);
    // A removed node applies the invalidations that it missed when it rejoins. They must not delete
    // a hard pin that was put after them.
    if (put_.pin.pin == Pin::kHard && !context_.locked_store.serves_named_keys()) {
      return fail(Code::kUnavailable,
                  "this node is cut off from the cluster, or joining it, and takes no hard pins; "
                  "check etcd and the network");
    }
    for (std::size_t index = 0; index < digests_.size(); ++index) {
      context_.store().set_cluster_version(put_.slots[index], {0, put_.replicas}, put_.atomic);
      // Records the slot's digest and a sequence number, which make up its directory entry.
      context_.local_replicas.assign_entry(put_.slots[index], digests_[index]);
    }
    store(all_indices(digests_.size()));
    std::vector<DirectoryEntry> entries;
    for (const std::size_t index : stored_)
      entries.push_back(context_.local_replicas.entry_of(put_.slots[index]));
    lock.unlock();
    context_.publisher.publish_now(entries, budget_.deadline());
    return {};
  }

  // One attempt at steps 1 and 2 of the header. A claim is a location record that is sent to the
  // directory nodes before the value is stored, so that a concurrent writer queries this node and
  // finds the key `pending`. If the attempt fails, ~KeyLock withdraws the claims.
  Status claim_and_store(const View& view) {
    // Checks the membership lease, and lists this node as a writer in the offline nodes' records.
    TIFFIN_TRY(context_.prepare_to_write(view, keys_.scope));
    StoreLock lock(context_.locked_store);
    TIFFIN_TRY(context_.local_replicas.await_unlocked(digests_, budget_.deadline()));
    LocalReplicas::KeyLock key_lock(context_.local_replicas, keys_.scope);
    const std::vector<DirectoryEntry> claims = make_claims(key_lock);
    lock.unlock();
    // With `writing`, the directory nodes delete the offline nodes' locations of these keys, and a
    // node replies "absent" only once no crash can bring its value back.
    LocationQuery query(
        context_.peers, view, keys_, digests_,
        {.depth = LocationQuery::Depth::kAllReplicas, .writing = true, .claims = claims},
        budget_.deadline());
    const Status queried = query.run();
    lock.lock();
    TIFFIN_TRY(queried);

    KeyIndices writable;
    bool has_conflict = false;
    for (std::size_t index = 0; index < digests_.size(); ++index) {
      const LocationQuery::KeyLocations& found = query[index];
      if (!put_.overwrite && !found.replicas.empty()) continue;
      writable.push_back(index);
      replaces_[index] =
          replaces_[index] || (put_.overwrite && (!found.replicas.empty() || found.pending));
      replaces_durable_pin_[index] =
          std::ranges::any_of(found.replicas, [&](const LocationQuery::Replica& replica) {
            return replica.pin == Pin::kHard && view.members[replica.node_index].has_disk();
          });
      highest_seen_ = std::max(highest_seen_, found.highest_version);
      // A claim is superseded if a concurrent delete of older versions has covered its version.
      has_conflict = has_conflict || (!put_.overwrite && found.pending) ||
                     key_lock.is_superseded(digests_[index]);
    }
    if (has_conflict || highest_seen_ >= version_) {
      return fail(Code::kUnavailable, "others keep writing the same key; try again");
    }
    TIFFIN_TRY(budget_.check());
    // The membership lease may have expired during the query, and this node must then not write.
    TIFFIN_TRY(context_.membership.check_fence());
    const bool logs_later = put_.overwrite && put_.pin.pin == Pin::kHard &&
                            context_.locked_store.has_disk() && view.offline_with_disks > 0;
    TIFFIN_TRY(context_.missed_writes.log_writes(
        view, writes_of(writable, put_.overwrite && !logs_later)));
    if (logs_later) view_to_log_in_ = view.fingerprint;
    store(writable);
    for (const std::size_t index : stored_) {
      if (replaces_[index]) overwrite_guard_.add(digests_[index], version_);
    }
    // Waits until no crash can bring back the local values that were replaced. The put is already
    // committed, so an error must not cause another attempt; run() returns it at the end.
    erased_ = context_.locked_store.wait_for_erasures(budget_.deadline(), keys_.keys);
    return {};
  }

  std::vector<LoggedWrite> writes_of(const KeyIndices& indices, bool replaces) const {
    std::vector<LoggedWrite> writes;
    writes.reserve(indices.size());
    for (const std::size_t index : indices)
      writes.push_back({digests_[index].low, version_, replaces});
    return writes;
  }

  std::vector<DirectoryEntry> make_claims(LocalReplicas::KeyLock& key_lock)
      TIFFIN_REQUIRES(store_mutex) {
    const store::ObjectTable& objects = context_.objects();
    for (std::size_t index = 0; index < digests_.size(); ++index) {
      const Slot older = objects.find(keys_.scope, keys_.keys[index]);
      // An old local value may be in transit to a node that the query will not find yet. So its
      // older versions must be deleted later, even if the query finds no other replica.
      replaces_[index] = older != store::kNoSlot && put_.overwrite;
      if (older != store::kNoSlot) highest_seen_ = std::max(highest_seen_, objects[older].version);
    }
    version_ = context_.local_replicas.next_version(highest_seen_);
    std::vector<DirectoryEntry> claims;
    for (std::size_t index = 0; index < digests_.size(); ++index) {
      context_.store().set_cluster_version(put_.slots[index], {version_, put_.replicas},
                                           put_.atomic);
      claims.push_back(key_lock.add(put_.slots[index], digests_[index], keys_.keys[index]));
    }
    return claims;
  }

  // An invalidation discards the puts in progress. Such a put counts as stored just before the
  // invalidation, except in these two cases.
  Status check_invalidation(const KeyIndices& indices) const TIFFIN_REQUIRES(store_mutex) {
    if (indices.empty() || !context_.objects().is_invalidated(put_.slots[indices[0]])) return {};
    // One that this node missed may be older than this put.
    if ((put_.kind == KeyKind::kNamed || put_.pin.pin == Pin::kHard) &&
        any_contains(context_.local_replicas.missed_invalidations, put_.ns))
      return rejoined_error();
    // The invalidation may still fail on the nodes that have the old values.
    if (std::ranges::none_of(indices, [&](std::size_t index) { return replaces_[index]; }))
      return {};
    return fail(Code::kUnavailable, "the namespace was invalidated during the put; try again");
  }

  // Commits `indices`, which must be sorted, and aborts the other keys.
  void store(const KeyIndices& indices) TIFFIN_REQUIRES(store_mutex) {
    store::Store& store = context_.store();
    if (const ViewPtr view = context_.peers.view()) incarnation_ = view->self_member().incarnation;
    if (context_.local_replicas.refuses(put_.pin.pin)) {
      for (const Slot slot : put_.slots) store.abort(slot);
      discarded_ = stopping_error();
      return;
    }
    discarded_ = check_invalidation(indices);
    std::vector<Slot> slots;
    for (std::size_t index = 0; index < digests_.size(); ++index) {
      if (std::ranges::binary_search(indices, index)) {
        slots.push_back(put_.slots[index]);
      } else {
        store.abort(put_.slots[index]);
      }
    }
    const std::vector<bool> stored =
        store.commit(slots, {put_.overwrite, put_.atomic, pin_request(put_.pin)});
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (stored[i]) outcomes_[indices[i]] = Outcome::kYes;
      // A committed object is not live if its namespace was invalidated after the reservation, or
      // if a later item of the batch has overwritten the same key.
      if (stored[i] && context_.objects().is_live(slots[i])) stored_.push_back(indices[i]);
    }
  }

  Status replicate() {
    if (put_.replicas == 1) return {};
    context_.locked_store.wakeup().notify();  // Start the disk writes now.
    std::vector<ReplicationTask> tasks;
    const std::uint64_t self = context_.peers.view()->self_member().incarnation;
    for (const std::size_t index : stored_)
      tasks.push_back({keys_.keys[index], version_, put_.replicas, {self}});
    Status replicated;
    static_cast<void>(
        context_.peers.retry_until(budget_.deadline(), [&](const View& view) -> Status {
          const Status attempt =
              send_replicas(context_, view, keys_.scope, tasks, {.atomic = put_.atomic}, budget_);
          // An earlier error is more informative than the final timeout.
          if (attempt.ok() || replicated.ok() || budget_.check().ok()) replicated = attempt;
          return !attempt.ok() && attempt.error().code == Code::kStoreFull && !put_.wait_for_space
                     ? Status()
                     : attempt;
        }));
    TIFFIN_TRY(replicated);
    // A node that is leaving may have moved the value first, and made fewer replicas.
    const StoreLock lock(context_.locked_store);
    if (!context_.local_replicas.draining || std::ranges::none_of(tasks, &ReplicationTask::gone))
      return {};
    return fail(Code::kUnavailable, "this node is being drained or stopped; put through another");
  }

  Status delete_older_versions() {
    KeyIndices indices = stored_;
    std::erase_if(indices, [&](std::size_t index) { return !replaces_[index]; });
    if (indices.empty()) return {};
    // Of two concurrent writers, the one with the higher version has seen the other. A value
    // between that and this put's version was therefore put after this put's value was removed.
    const std::vector<std::uint64_t> version_limits(digests_.size(), highest_seen_ + 1);
    std::vector<Outcome> dropped(digests_.size());
    TIFFIN_TRY(make_replacements_durable());
    bool has_rejoined = false;
    TIFFIN_TRY(context_.peers.retry_until(budget_.deadline(), [&](const View& view) -> Status {
      // Recovery may have dropped the new value in favour of one that this would delete.
      has_rejoined = view.self_member().incarnation != incarnation_;
      if (has_rejoined) return {};
      TIFFIN_TRY(context_.prepare_to_write(view, keys_.scope));
      // Log again, for a replica node that has gone offline since the commit. That node may
      // already have the new value. Without `replaces`, it at worst hides a hard pin on its return,
      // and does not drop it.
      TIFFIN_TRY(context_.missed_writes.log_writes(view, writes_of(indices, /*replaces=*/false)));
      LocationQuery query(context_.peers, view, keys_, digests_,
                          {.depth = LocationQuery::Depth::kAllReplicas, .writing = true},
                          budget_.deadline());
      return query.delete_older(indices, version_limits, /*force=*/true, dropped);
    }));
    return has_rejoined ? rejoined_error() : Status();
  }

  // Leaves out the keys that no longer have a value here.
  std::vector<Slot> current_slots(const KeyIndices& indices) const TIFFIN_REQUIRES(store_mutex) {
    std::vector<Slot> slots;
    for (const std::size_t index : indices) {
      const Slot slot = context_.objects().find(keys_.scope, keys_.keys[index]);
      if (slot != store::kNoSlot) slots.push_back(slot);
    }
    return slots;
  }

  // A hard pin on another node's disk is deleted only after its replacement is durable here.
  Status make_replacements_durable() {
    StoreLock lock(context_.locked_store);
    if (!context_.locked_store.has_disk()) return {};
    KeyIndices indices = stored_;
    std::erase_if(indices, [&](std::size_t index) { return !replaces_durable_pin_[index]; });
    return context_.locked_store.wait_until_durable(current_slots(indices), budget_.deadline());
  }

  // An offline node drops its hard pin of a key that is logged as replaced, so the new value must
  // be durable first. If this fails, that node only hides its pin.
  Status log_durable_replacements() {
    StoreLock lock(context_.locked_store);
    const Time now = Clock::now();
    TIFFIN_TRY(context_.locked_store.wait_until_durable(current_slots(stored_),
                                                        now + ((budget_.deadline() - now) / 2)));
    lock.unlock();
    // In a later view, a node may be offline with a newer value.
    const ViewPtr view = context_.peers.view();
    if (view->fingerprint != view_to_log_in_) return view_mismatch();
    TIFFIN_TRY(context_.prepare_to_write(*view, keys_.scope));
    return context_.missed_writes.log_writes(*view, writes_of(stored_, /*replaces=*/true));
  }

  // Without a rollback, a retry would find the key taken by a value that lacks its replicas.
  void roll_back() {
    const StoreLock lock(context_.locked_store);
    const store::ObjectTable& objects = context_.objects();
    for (const std::size_t index : stored_) {
      const Slot slot = objects.find(keys_.scope, keys_.keys[index]);
      if (slot != store::kNoSlot && objects[slot].version == version_)
        context_.store().unlink(slot, store::RemovalReason::kStale);
    }
  }

  const ClusterContext& context_;
  const PendingPut& put_;
  TimeBudget& budget_;
  LocalReplicas::OverwriteGuard overwrite_guard_;
  std::vector<std::string> key_storage_;
  wire::Keys keys_;
  std::vector<Digest> digests_;
  std::vector<Outcome> outcomes_;
  std::vector<bool> replaces_;
  std::vector<bool> replaces_durable_pin_;  // The old value is a hard pin on another node's disk.
  KeyIndices stored_;
  std::uint64_t highest_seen_ = 0;
  std::uint64_t version_ = 0;
  std::uint64_t incarnation_ = 0;                // This node's, when it stored the values.
  std::optional<std::uint64_t> view_to_log_in_;  // A fingerprint, for log_durable_replacements().
  Status discarded_;
  Status erased_;
};

}  // namespace

Result<wire::Outcomes> commit(const ClusterContext& context, const PendingPut& put,
                              const PutHooks& hooks, TimeBudget& budget) {
  return PutCoordinator(context, put, budget).run(hooks);
}

}  // namespace tiffin::cluster

#include "server/cluster/replication/replica_receiver.h"

#include <algorithm>

#include "protocol/transport/read_values.h"
#include "server/cluster/directory/location_query.h"

namespace tiffin::cluster {
namespace {

using std::chrono::milliseconds;

// These timeouts are short, because the sender gives up on a receiver that sends nothing.
constexpr milliseconds kKeyLockTimeout{200};
constexpr milliseconds kReserveTimeout{1000};
constexpr milliseconds kClaimTimeout{700};
constexpr milliseconds kProgressInterval{100};
constexpr std::chrono::seconds kSenderIdleTimeout{3};

Status check(const PullReplicas& request, std::span<const Digest> digests) {
  TIFFIN_TRY(check_namespace(request.scope.namespace_name));
  const bool named = request.scope.kind == KeyKind::kNamed;
  for (const ObjectDescriptor& descriptor : request.descriptors) {
    TIFFIN_TRY(check_key(descriptor.key));
    if (descriptor.parent.size() > (named ? 0 : kMaxKeyBytes) || descriptor.meta.size == 0 ||
        descriptor.meta.replication_factor < 1 ||
        descriptor.meta.replication_factor > kMaxReplicas ||
        (descriptor.meta.version != 0) != named) {
      return invalid("the request to replicate '{}' has invalid metadata",
                     printable(descriptor.key));
    }
  }
  const std::unordered_set<Digest, Digest::Hash> distinct(digests.begin(), digests.end());
  return distinct.size() == digests.size() ? Status() : invalid("a key is given twice");
}

// Must be created and destroyed under the store's lock.
class ReplicaReceiver {
 public:
  ReplicaReceiver(const ClusterContext& context, const View& view, const PullReplicas& request,
                  std::span<const Digest> digests)
      : context_(context),
        view_(view),
        request_(request),
        digests_(digests),
        named_(request.scope.kind == KeyKind::kNamed),
        key_lock_(context.local_replicas, request.scope),
        outcomes_(digests.size(), Outcome::kNoSpace) {}
  ReplicaReceiver(const ReplicaReceiver&) = delete;
  ReplicaReceiver& operator=(const ReplicaReceiver&) = delete;
  ~ReplicaReceiver() TIFFIN_REQUIRES(store_mutex) {
    for (const Incoming& incoming : incoming_) {
      if (incoming.slot != store::kNoSlot) context_.store().abort(incoming.slot);
    }
    context_.locked_store.wakeup().notify();
  }

  Result<wire::Outcomes> run(const ProgressCallback& report_progress) TIFFIN_REQUIRES(store_mutex) {
    reserve();
    const auto refused = std::ranges::count(outcomes_, Outcome::kNoSpace) - std::ssize(incoming_);
    if (incoming_.empty() || (request_.atomic && (refused > 0 || is_contended_)))
      return wire::Outcomes{outcomes_};
    {
      const StoreUnlock unlock(context_.locked_store);
      if (named_) TIFFIN_TRY(claim());
      TIFFIN_TRY(read(report_progress));
    }
    TIFFIN_TRY(context_.check_fence(request_.scope));
    if (!context_.peers.is_current(view_)) return view_mismatch();
    commit();
    if (named_) {
      TIFFIN_TRY(context_.locked_store.wait_for_erasures(Clock::now() + kDiskTimeout, keys_.keys));
    } else {
      const StoreUnlock unlock(context_.locked_store);
      context_.publisher.publish_now(stored_, Clock::now() + kShortTimeout);
    }
    return wire::Outcomes{outcomes_};
  }

 private:
  struct Incoming {
    std::size_t index;
    Slot slot;
    Target buffer;
    transport::ReadRequest read_request;
  };

  void reserve() TIFFIN_REQUIRES(store_mutex) {
    store::Store& store = context_.store();
    store::Store::EvictionGuard parents(store);
    for (const ObjectDescriptor& descriptor : request_.descriptors) {
      if (!descriptor.parent.empty()) parents.add(request_.scope, descriptor.parent);
    }
    store.drain_some_hits();
    store::WorkBudget budget;
    const Time deadline = Clock::now() + kReserveTimeout;
    for (std::size_t index = 0; index < digests_.size();) {
      if (!budget.is_spent() && try_reserve(index, budget)) {
        ++index;
        continue;
      }
      // Other clients get the lock between two slices of eviction.
      budget = {};
      const StoreUnlock unlock(context_.locked_store);
      yield();
      if (Clock::now() > deadline || context_.locked_store.is_stopping()) return;
    }
  }

  // Returns false if the budget ran out before there was space.
  bool try_reserve(std::size_t index, store::WorkBudget& budget) TIFFIN_REQUIRES(store_mutex) {
    store::Store& store = context_.store();
    const ObjectDescriptor& descriptor = request_.descriptors[index];
    budget.spend();
    // Another write may have locked the key while the store was unlocked.
    if (!context_.local_replicas.await_unlocked(digests_.subspan(index, 1), Time()).ok()) {
      outcomes_[index] = Outcome::kNo;
      is_contended_ = true;
      return true;
    }
    const Slot existing = store.objects().find(request_.scope, descriptor.key);
    if (existing != store::kNoSlot &&
        store.objects()[existing].version >= descriptor.meta.version) {
      outcomes_[index] = upgrade_existing(existing, index) ? Outcome::kYes : Outcome::kNo;
      return true;
    }
    const std::uint64_t size = descriptor.meta.size;
    if (size > store.capacity() ||
        !(request_.evict || has_spare_capacity(context_.locked_store, size)))
      return true;
    const store::Reserved reserved =
        store.try_reserve(request_.scope, descriptor.key, descriptor.parent, size, kAnyNumaNode,
                          budget, store::kWithinLimit);
    if (reserved.is_pending || reserved.slot == store::kNoSlot) return !reserved.is_pending;
    const Slot slot = reserved.slot;
    store.set_cluster_version(slot, {descriptor.meta.version, descriptor.meta.replication_factor},
                              descriptor.meta.is_atomic);
    claims_.push_back(key_lock_.add(slot, digests_[index], descriptor.key));
    keys_.keys.emplace_back(descriptor.key);
    incoming_.push_back({index, slot, {store.objects().bytes_of(slot).data(), size}, {}});
    return true;
  }

  // Raises the pin and replication factor of a value that is already here to those requested.
  // Returns false if the value is being moved away, and so cannot count as a replica.
  bool upgrade_existing(Slot slot, std::size_t index) const TIFFIN_REQUIRES(store_mutex) {
    const ObjectDescriptor& descriptor = request_.descriptors[index];
    const store::Object& object = context_.objects()[slot];
    if (object.version > descriptor.meta.version) return true;
    if (context_.local_replicas.moving_out.contains(digests_[index]) ||
        context_.local_replicas.refuses(descriptor.pin.pin))
      return false;
    if (descriptor.meta.replication_factor > object.replicas)
      context_.store().set_replicas(slot, descriptor.meta.replication_factor);
    if (descriptor.pin.pin > object.pin) {
      context_.store().set_pin(request_.scope, descriptor.key, pin_request(descriptor.pin));
    }
    return true;
  }

  // Claims the keys before their bytes are read, so that a concurrent removal finds these replicas.
  Status claim() {
    std::vector<Digest> digests;
    for (const DirectoryEntry& claim : claims_) digests.push_back(claim.digest);
    const Time deadline = Clock::now() + kClaimTimeout;
    LocationQuery query(context_.peers, view_, keys_, digests,
                        {.depth = LocationQuery::Depth::kAllReplicas, .claims = claims_}, deadline);
    return query.query_directory(all_indices(digests.size()));
  }

  Status read(const ProgressCallback& report_progress) {
    std::vector<transport::ReadRequest*> read_requests;
    Clock::duration allowance{};
    for (Incoming& incoming : incoming_) {
      const ObjectDescriptor& descriptor = request_.descriptors[incoming.index];
      incoming.read_request = {{.key = descriptor.key,
                                .buffer_bytes = descriptor.meta.size,
                                .version = descriptor.meta.version},
                               {&incoming.buffer, 1}};
      read_requests.push_back(&incoming.read_request);
      allowance += transfer_allowance(descriptor.meta.size);
    }
    Time reported = Clock::now();
    const auto should_abort = [&] {
      if (const Time now = Clock::now(); now - reported >= kProgressInterval) {
        const Clock::duration extension = std::min(now - std::exchange(reported, now), allowance);
        allowance -= extension;
        report_progress(extension);
      }
      return context_.locked_store.is_stopping() || !context_.peers.is_current(view_);
    };
    const Status status = context_.peers.connections().with_connection(
        view_.members[view_.node_indices.at(request_.envelope.from)].address,
        {Clock::now() + kDiskTimeout, kSenderIdleTimeout, should_abort},
        [&](transport::Connection& connection) {
          return transport::read_values(connection, request_.scope, read_requests, true);
        });
    return status.ok() ? status : Error{Code::kUnavailable, status.error().message};
  }

  void commit() TIFFIN_REQUIRES(store_mutex) {
    const auto is_valid = [&](const Incoming& incoming) TIFFIN_REQUIRES(store_mutex) {
      return incoming.read_request.size == incoming.buffer.size() &&
             !key_lock_.is_superseded(digests_[incoming.index]) &&
             !context_.local_replicas.refuses(request_.descriptors[incoming.index].pin.pin);
    };
    const bool all_valid = std::ranges::all_of(incoming_, is_valid);
    std::vector<Slot> slots;
    for (std::size_t i = 0; i < incoming_.size(); ++i) {
      Incoming& incoming = incoming_[i];
      const bool stores = request_.atomic ? all_valid : is_valid(incoming);
      outcomes_[incoming.index] = stores ? Outcome::kYes : Outcome::kNo;
      if (!stores) continue;
      context_.store().set_element_bytes(incoming.slot, incoming.read_request.element_bytes);
      context_.store().set_put_time(incoming.slot, incoming.read_request.put_time);
      slots.push_back(std::exchange(incoming.slot, store::kNoSlot));
      if (request_.atomic && i + 1 < incoming_.size()) continue;
      context_.store().commit(
          slots, {named_, request_.atomic, pin_request(request_.descriptors[incoming.index].pin)});
      for (const Slot slot : std::exchange(slots, {})) {
        if (context_.objects().is_live(slot))
          stored_.push_back(context_.local_replicas.entry_of(slot));
      }
    }
    // A local put of the same block may have come first, with a weaker pin.
    for (const Incoming& incoming : incoming_) {
      if (named_ || outcomes_[incoming.index] != Outcome::kYes) continue;
      const Slot slot =
          context_.objects().find(request_.scope, request_.descriptors[incoming.index].key);
      if (slot != store::kNoSlot && !upgrade_existing(slot, incoming.index))
        outcomes_[incoming.index] = Outcome::kNo;
    }
  }

  const ClusterContext& context_;
  const View& view_;
  const PullReplicas& request_;
  std::span<const Digest> digests_;
  const bool named_;
  LocalReplicas::KeyLock key_lock_;
  std::vector<Outcome> outcomes_;
  bool is_contended_ = false;
  // These three have one element for each value that space was reserved for.
  std::vector<Incoming> incoming_;
  std::vector<DirectoryEntry> claims_;
  wire::Keys keys_{request_.scope, {}};
  std::vector<DirectoryEntry> stored_;
};

Status await_readiness(const ClusterContext& context, const PullReplicas& request,
                       std::span<const Digest> digests, Time deadline)
    TIFFIN_REQUIRES(store_mutex) {
  Pin strongest = Pin::kNone;
  for (const ObjectDescriptor& descriptor : request.descriptors)
    strongest = std::max(strongest, descriptor.pin.pin);
  while (context.store().disk().writes().must_wait(request.scope.kind, strongest)) {
    if (!context.locked_store.wait_for_change(deadline))
      return fail(Code::kUnavailable, "its disk is behind; check the drive");
  }
  return context.local_replicas.await_unlocked(digests, deadline);
}

}  // namespace

Result<wire::Outcomes> receive_replicas(const ClusterContext& context, const PullReplicas& request,
                                        const ProgressCallback& report_progress) {
  std::vector<Digest> digests;
  for (const ObjectDescriptor& descriptor : request.descriptors)
    digests.push_back(digest_of(request.scope, descriptor.key));
  TIFFIN_TRY(check(request, digests));
  StoreLock lock(context.locked_store);
  const Time arrived_at = Clock::now();
  const auto attempt = [&]() TIFFIN_REQUIRES(store_mutex) -> Result<wire::Outcomes> {
    TIFFIN_TRY(await_readiness(context, request, digests, arrived_at + kKeyLockTimeout));
    TIFFIN_LET(view, context.peers.require_same_view(request.envelope));
    TIFFIN_TRY(context.check_fence(request.scope));
    if (context.local_replicas.draining)
      return fail(Code::kUnavailable, "it is being drained; add a node");
    return ReplicaReceiver(context, *view, request, digests).run(report_progress);
  };
  const bool reads_may_use_space = request.evict && context.locked_store.inflight_reads().any();
  TIFFIN_LET(first, attempt());
  if (!reads_may_use_space || std::ranges::count(first.outcomes, Outcome::kNoSpace) == 0)
    return first;
  context.locked_store.wait_for_inflight_reads(arrived_at);
  // Values that the first attempt stored are not read again.
  if (Result<wire::Outcomes> second = attempt(); second.ok()) return second;
  return first;
}

// These margins are wider than those that a spill leaves, so values never bounce between two nodes.
bool has_spare_capacity(LockedStore& locked_store, std::uint64_t bytes) {
  const store::DiskTier& disk = locked_store.disk();
  if (!disk.exists()) return locked_store.has_free_space(bytes + (locked_store.capacity() / 16));
  const std::uint64_t incoming_bytes =
      disk.writes().backlog_bytes() + locked_store.objects().occupancy().reserved_bytes;
  return disk.used_bytes() + incoming_bytes + bytes <= disk.capacity_bytes() / 4 * 3;
}

}  // namespace tiffin::cluster

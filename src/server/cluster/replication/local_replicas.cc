#include "server/cluster/replication/local_replicas.h"

#include <algorithm>

#include "util/clock.h"
#include "util/random.h"

namespace tiffin::cluster {
namespace {

DirectoryEntry deletion_of(DirectoryEntry entry) {
  entry.meta.size = 0;
  return entry;
}

Error write_in_progress() {
  return {Code::kUnavailable, "another write of the same key is under way; try again"};
}

// A value from outside the cluster has its disks' 32-bit identity as its version; see initialize().
bool is_pin_from_outside(const store::Object& object) {
  return object.pin == Pin::kHard && object.version <= UINT32_MAX;
}

}  // namespace

DirectoryEntry LocalReplicas::KeyLock::add(Slot slot, const Digest& digest, std::string_view key) {
  const DirectoryEntry entry = local_replicas_.assign_entry(slot, digest);
  local_replicas_.pending_[digest] = {entry.meta.version};
  claims_.emplace_back(entry, key);
  return entry;
}

// A claim that was not committed has replaced the key's location record, so restore or delete that.
LocalReplicas::KeyLock::~KeyLock() {
  for (const auto& [claim, key] : claims_) {
    local_replicas_.pending_.erase(claim.digest);
    const Slot stored = local_replicas_.locked_store_.objects().find(scope_, key);
    if (stored == store::kNoSlot) {
      local_replicas_.queue(deletion_of(claim));
    } else if (local_replicas_.slot_info_[stored].sequence < claim.sequence) {
      local_replicas_.queue(local_replicas_.assign_entry(stored, claim.digest));
    }
  }
  local_replicas_.locked_store_.notify_all();
}

void LocalReplicas::OverwriteGuard::add(const Digest& digest, std::uint64_t version) {
  local_replicas_.guarded_.insert(values_.emplace_back(digest, version));
}

LocalReplicas::OverwriteGuard::~OverwriteGuard() {
  if (values_.empty()) return;
  const StoreLock lock(local_replicas_.locked_store_);
  for (const auto& [digest, version] : values_) {
    auto entry = local_replicas_.guarded_.equal_range(digest).first;
    while (entry->second != version) ++entry;
    local_replicas_.guarded_.erase(entry);
  }
  local_replicas_.locked_store_.notify_all();
}

bool LocalReplicas::is_guarded(const Digest& digest, std::uint64_t version_limit) const {
  const auto [first, last] = guarded_.equal_range(digest);
  return std::any_of(first, last, [&](const auto& entry) { return entry.second < version_limit; });
}

LocalReplicas::LocalReplicas(LockedStore& locked_store, Peers& peers, MembershipManager& membership,
                             std::function<void()> on_change)
    : locked_store_(locked_store),
      peers_(peers),
      membership_(membership),
      on_change_(std::move(on_change)) {
  peers.register_handler<ReplicaStat>(
      [this](const ReplicaStat& request) { return handle_stat(request); });
  peers.register_handler<DeleteOlder>(
      [this](const DeleteOlder& request) { return handle_delete(request); });
}

void LocalReplicas::initialize() {
  const auto add_entry = [&](Slot slot) TIFFIN_REQUIRES(store_mutex) {
    const store::ObjectTable& objects = locked_store_.objects();
    const store::Object& object = objects[slot];
    // A value from outside the cluster gets a lower version than any written inside it.
    if (object.kind == KeyKind::kNamed && object.version == 0) {
      locked_store_.store().set_cluster_version(slot, {locked_store_.disk_identity().identity, 1},
                                                object.grouped);
    }
    assign_entry(slot, digest_of({objects.namespace_of(slot), object.kind}, objects.key_of(slot)));
  };
  for (Slot cursor = 0; scan(cursor, add_entry, /*includes_hidden=*/true);) {
  }
  const StoreLock lock(locked_store_);
  locked_store_.store().set_unlink_listener([this](Slot slot) {
    store_mutex.assert_held();
    queue(deletion_of(entry_of(slot)));
  });
}

Status LocalReplicas::await_unlocked(std::span<const Digest> digests, Time deadline) {
  while (std::ranges::any_of(digests, [&](const Digest& digest) TIFFIN_REQUIRES(store_mutex) {
    return pending_.contains(digest);
  })) {
    if (!locked_store_.wait_for_change(deadline)) return write_in_progress();
  }
  return {};
}

DirectoryEntry LocalReplicas::assign_entry(Slot slot, const Digest& digest) {
  slot_info_.extend_to(slot) = {digest, ++last_sequence_};
  advance_version(locked_store_.objects()[slot].version);
  return entry_of(slot);
}

DirectoryEntry LocalReplicas::entry_of(Slot slot) {
  const SlotInfo& info = slot_info_.extend_to(slot);
  return {{info.digest},
          info.sequence,
          locked_store_.objects()[slot].kind == KeyKind::kNamed,
          meta_of(slot)};
}

ValueMeta LocalReplicas::meta_of(Slot slot) {
  const store::Object& object = locked_store_.objects()[slot];
  return {locked_store_.objects().size_of(slot), object.version, object.replicas, object.grouped};
}

ObjectDescriptor LocalReplicas::descriptor_of(Slot slot) {
  const store::ObjectTable& objects = locked_store_.objects();
  ObjectDescriptor descriptor{
      objects.key_of(slot), objects.parent_key_of(slot), meta_of(slot), {objects[slot].pin}};
  if (descriptor.pin.pin == Pin::kSoft)
    descriptor.pin.ttl_ms = to_ms(locked_store_.store().soft_until(slot) - Clock::now());
  return descriptor;
}

// Using the wall clock only makes a retry less likely. Correctness does not depend on it.
std::uint64_t LocalReplicas::next_version(std::uint64_t seen) {
  const auto now = std::chrono::nanoseconds(wall_time().time_since_epoch());
  advance_version(seen);
  return last_version_ = std::max(last_version_ + 1, static_cast<std::uint64_t>(now.count()));
}

// Equal versions of a key count as the same value. Nodes whose clocks are behind would all continue
// from `seen`, and two that cannot see each other's puts would then choose equal versions.
void LocalReplicas::advance_version(std::uint64_t seen) {
  constexpr std::uint64_t kMaxSkip = 1U << 16U;
  if (seen > last_version_) last_version_ = seen + (random_uint64() % kMaxSkip);
}

// When the queue is full, the directory is left with a stale hint or without a block's record.
void LocalReplicas::queue(const DirectoryEntry& entry) {
  if (changes_.empty()) on_change_();
  if (changes_.size() < kMaxChanges) changes_.push_back(entry);
}

Result<ReplicaStatReply> LocalReplicas::handle_stat(const ReplicaStat& request) {
  const wire::Keys& keys = request.keys;
  const bool named = keys.scope.kind == KeyKind::kNamed;
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  StoreLock lock(locked_store_);
  if (named) TIFFIN_TRY(peers_.require_same_view(request.envelope));
  if (named && membership_.recovery()) return membership_.check_fence().error();
  if (request.writing) locked_store_.store().drain_access_log();
  ReplicaStatReply reply{std::vector<ReplicaStatReply::Item>(digests.size())};
  for (std::size_t index = 0; index < digests.size() && !locked_store_.may_have_invalid_blocks();
       ++index) {
    ReplicaStatReply::Item& item = reply.items[index];
    item.pending = pending_.contains(digests[index]);
    const Slot slot = locked_store_.objects().find(keys.scope, keys.keys[index]);
    if (slot == store::kNoSlot) continue;
    if (request.for_client) locked_store_.store().on_found(slot);
    const store::Object& object = locked_store_.objects()[slot];
    item = {meta_of(slot),
            item.pending,
            locked_store_.store().has_any_lease(slot),
            moving_out.contains(digests[index]),
            object.pin,
            object.in_memory()};
  }
  if (named && request.writing)
    TIFFIN_TRY(locked_store_.wait_for_erasures(Clock::now() + kDiskTimeout, keys.keys));
  return reply;
}

Result<wire::Outcomes> LocalReplicas::handle_delete(const DeleteOlder& request) {
  const wire::Keys& keys = request.keys;
  if (request.version_limits.size() != keys.keys.size())
    return invalid("each key needs a version limit");
  const std::vector<Digest> digests = digests_of(keys.scope, keys.keys);
  StoreLock lock(locked_store_);
  // A deletion waits only for versions below its limit, and those wait for lower ones still, so
  // there is no cycle. The caller repeats a request that fails, until its own deadline.
  const Time deadline = Clock::now() + (kShortTimeout / 4);
  for (std::size_t index = 0; index < digests.size();) {
    if (!is_guarded(digests[index], request.version_limits[index])) {
      ++index;
      continue;
    }
    if (!locked_store_.wait_for_change(deadline)) return write_in_progress();
    index = 0;
  }
  TIFFIN_TRY(peers_.require_same_view(request.envelope));
  wire::Outcomes reply{std::vector(digests.size(), Outcome::kNo)};
  for (std::size_t index = 0; index < digests.size(); ++index) {
    const auto pending = pending_.find(digests[index]);
    if (pending != pending_.end() && pending->second.version < request.version_limits[index]) {
      pending->second.superseded = true;
    }
    const Slot slot = locked_store_.objects().find(keys.scope, keys.keys[index]);
    if (slot == store::kNoSlot ||
        locked_store_.objects()[slot].version >= request.version_limits[index])
      continue;
    if (request.is_repair && is_pin_from_outside(locked_store_.objects()[slot])) {
      locked_store_.store().hide(slot);
      continue;
    }
    const store::RemoveResult removal =
        locked_store_.store().remove(keys.scope, keys.keys[index], request.force);
    reply.outcomes[index] =
        removal == store::RemoveResult::kLeased ? Outcome::kLeased : Outcome::kYes;
  }
  locked_store_.wakeup().notify();
  TIFFIN_TRY(locked_store_.wait_for_erasures(Clock::now() + kDiskTimeout, keys.keys));
  return reply;
}

}  // namespace tiffin::cluster

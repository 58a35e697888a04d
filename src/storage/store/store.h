// Keys, bytes and their lifecycle. It knows nothing of models or sockets. For one thread.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "storage/store/catalog.h"
#include "storage/store/compactor.h"
#include "storage/store/disk_tier.h"
#include "storage/store/evictor.h"
#include "storage/store/leases.h"

namespace tiffin::store {

// The most memory that one object's records take: its entry, key cells and all private tables.
inline constexpr std::uint64_t kMaxMetadataBytesPerObject = 384;
// What a disk tier adds to that, at its peak during a start.
inline constexpr std::uint64_t kMaxDiskMetadataBytesPerObject = 384;
// What each policy that orders it adds: memory's, the disks' and a quota's.
inline constexpr std::uint64_t kMaxPolicyBytesPerObject = 160;

inline constexpr std::uint32_t kMaxListedNamespaces = 1024;

struct CommitOptions {
  bool overwrite = false;
  bool atomic = false;  // Readers see all of the objects or none.
  PinRequest pin;
};

enum class Removal : std::uint8_t { kRemoved, kAbsent, kLeased };

class Store {
 public:
  // Keeps objects from eviction for as long as it lives.
  class Spared {
   public:
    explicit Spared(Store& store) : catalog_(store.catalog_) {}
    Spared(const Spared&) = delete;
    Spared& operator=(const Spared&) = delete;
    ~Spared();
    void add(const Scope& scope, std::string_view key);

   private:
    Catalog& catalog_;
    std::vector<AnchorId> anchors_;
  };

  Store(std::span<std::byte> arena, const memory::Segments& segments, index::Writer index,
        const MakePolicy& make_policy, std::uint64_t first_lease_id);
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;

  const index::Writer& index() const { return index_; }
  const ObjectTable& objects() const { return objects_; }
  std::uint64_t capacity() const { return allocator_.capacity(); }
  std::uint64_t free_bytes() const { return allocator_.free_bytes(); }
  const Placement& placement() const { return placement_; }

  void watch(Watcher& watcher) { tiers_.watch(watcher); }
  void unwatch(Watcher& watcher) { tiers_.unwatch(watcher); }
  // `listener` is called for each visible object just before it is unlinked or hidden.
  void on_departure(std::function<void(Slot)> listener) {
    catalog_.on_departure(std::move(listener));
  }

  void attach(index::ReaderTable& reader) { readers_.attach(reader); }
  void detach(index::ReaderTable& reader);
  // Takes in the hits that readers have reported, and frees what they have let go of.
  void hear_readers();

  bool contains(const Scope& scope, std::string_view key) const {
    return objects_.find(scope, key) != kNoSlot;
  }
  // By a reader or by the disk's I/O.
  bool is_held(Slot slot) const { return catalog_.is_held(slot); }
  Time soft_until(Slot slot) const { return catalog_.soft_pins().expiry_of(slot); }
  // Like contains(), and counts as a use.
  bool touch(const Scope& scope, std::string_view key);

  // See NodeOptions::lookup_lease. Set it before any client comes.
  void set_lookup_lease(std::chrono::milliseconds time);
  // A client has read a stored object, or found that it exists.
  void on_read(Slot slot, Time when);
  void on_found(Slot slot);
  // By a lease of either kind. Hear the readers first.
  bool resists_removal(Slot slot) const;

  // Set these two before the disk opens.
  void set_eviction_rules(const EvictionRules& rules) { tiers_.set_eviction_rules(rules); }
  void set_quota(const std::string& space, std::uint64_t bytes) {
    tiers_.quotas().set(space, bytes);
  }
  // 0 is none.
  std::uint64_t quota_of(std::string_view space) const;
  // For what the disks held. Only hard pins can stay beyond a quota.
  void trim_to_quotas();

  // False if values of this total footprint cannot all be reserved now.
  bool may_fit(std::string_view space, std::uint64_t bytes);
  // Whether such a reservation needs no eviction, but of what was invalidated.
  bool has_free(std::uint64_t bytes);
  void evict_until_free(std::uint64_t bytes) { evictor_.evict_until_free(bytes); }
  // The objects that eviction would take first from the lowest tier, up to either limit. A chain is
  // followed upwards for as long as it has no fork.
  std::vector<Slot> coldest(std::uint64_t bytes, std::size_t max_objects);
  // Evicts as needed, so spare the parent first. kNoSlot while too much is held. `size` is 1 to
  // capacity().
  Slot reserve(const Scope& scope, std::string_view key, std::string_view parent,
               std::uint64_t size, NumaNodeId preferred = kAnyNumaNode);
  std::uint64_t offset_of(Slot slot) const { return index_.table().entry(slot).offset.get(); }
  // For each slot, false if another writer came first.
  std::vector<bool> commit(std::span<const Slot> slots, const CommitOptions& options);
  void abort(Slot slot) { catalog_.discard(slot); }

  // For a reserved object, or one that was restored from the disk. The disk is not updated.
  void set_stamp(Slot slot, Stamp stamp, bool grouped) { catalog_.set_stamp(slot, stamp, grouped); }
  // For a stored object. Its disk record is updated too.
  void set_replicas(Slot slot, std::uint8_t replicas);
  // Removes a stored object whatever its leases, and does not count that as a client's removal.
  void unlink(Slot slot, Exit exit) { catalog_.unlink(slot, exit); }
  Removal remove(const Scope& scope, std::string_view key, bool force);
  bool set_pin(const Scope& scope, std::string_view key, const PinRequest& pin);
  // For a hard-pinned object; see Catalog. Both outlast a restart once the disk has synced.
  void hide(Slot slot);
  bool reveal(Slot slot);
  // Returns the number of objects that it had. Their memory comes back through maintain().
  std::uint64_t invalidate(std::string_view space);
  // Keeps the namespace, and so the fingerprints of its keys, even while it has no objects.
  void retain_namespace(std::string_view space) { catalog_.retain_namespace(space); }

  DiskTier& disk() { return disk_; }
  // Writes the objects if need be, and frees their memory. For each key, `then` is told whether it
  // is now on disk only.
  void demote(const Scope& scope, std::span<const std::string_view> keys,
              std::function<void(const std::vector<bool>&)> then);

  Leases& leases() { return leases_; }
  // For the work of clients that have no table here, and for leases.
  void count(index::Fate fate, const index::Amount& amount) { counted_here_.reads[fate] += amount; }
  void count(const index::FinishedCall& call);
  // The first counts a hit or a miss.
  bool lease(LeaseId id, const Scope& scope, std::string_view key, bool read_ahead = true);
  void lease(LeaseId id, Slot slot, bool read_ahead);
  // With no keys, ends the whole lease.
  void end_lease(LeaseId id, const Scope& scope, std::span<const std::string_view> keys);

  // Appends a bounded part of the listing. Start with cursor 0, which is also returned at the end.
  std::uint32_t list(const Scope& scope, std::string_view prefix, std::uint32_t cursor,
                     std::vector<ObjectInfo>& objects) const;

  // Does a bounded share of the work that is due, and returns when there is more.
  Time maintain(Time now);

  index::Counts counts() const;
  // The fullest first: all that have a quota, and up to kMaxListedNamespaces others.
  std::vector<NamespaceInfo> namespaces() const;
  Stats stats() const;

 private:
  index::Writer index_;
  memory::Allocator allocator_;
  Placement placement_;
  Readers readers_;
  Catalog catalog_;
  const ObjectTable& objects_ = catalog_.objects();
  Tiers& tiers_ = catalog_.tiers();
  Compactor compactor_;
  Evictor evictor_;
  DiskTier disk_;
  Leases leases_;
  std::chrono::milliseconds lookup_lease_{0};
  index::Counts counted_here_;
  std::uint64_t puts_ = 0;
  std::uint64_t put_bytes_ = 0;
  std::uint64_t removes_ = 0;
  std::uint64_t quota_refusals_ = 0;
};

}  // namespace tiffin::store

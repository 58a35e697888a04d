// Every object's state, and the transitions between states.
//
//   reserved --publish--> stored --unlink--> retired --last reader leaves--> free
//
// - Only a stored object can be found, and only a retired or free one is never read again.
// - A hidden object is stored and hard-pinned, but the index does not lead to it. Its key is free
//   for other values, and watchers take it for gone.
// - A slot names one value. What belongs to the key and outlasts an overwrite (its children and its
//   leases) hangs on an anchor.
// - A block that is absent but has children keeps a placeholder in the index. So a chain is whole
//   again when the block comes back, in whatever order its blocks were stored.
// - A stored object is in memory, on disk or both, and each tier has a policy of its own. Neither
//   is offered the last copy of a parent, and a reserved child counts already.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string_view>
#include <vector>

#include "protocol/shm/writer.h"
#include "storage/eviction/policy.h"
#include "storage/eviction/slot_heap.h"
#include "storage/memory/allocator.h"
#include "storage/store/changes.h"
#include "storage/store/quotas.h"
#include "storage/store/readers.h"
#include "storage/store/spaces.h"
#include "util/clock.h"
#include "util/key.h"
#include "util/numa_node.h"

namespace tiffin::store {

using eviction::EvictionPolicy;
using eviction::MakePolicy;
using eviction::Rank;
using eviction::SlotHeap;
using index::kNoSlot;
using index::Slot;

using AnchorId = std::uint32_t;
inline constexpr AnchorId kNoAnchor = 0;

enum class State : std::uint8_t { kFree, kReserved, kStored, kRetired, kPlaceholder };

enum class DiskCopy : std::uint8_t { kNone, kQueued, kWriting, kWritten };

enum class LoadOutcome : std::uint8_t {
  kLoaded,
  kFailed,   // The object stays on disk.
  kDamaged,  // That ends the object.
};

// What a cluster knows of a value. It follows the value to other nodes and to the disk.
struct Stamp {
  std::uint64_t version = 0;  // Orders the values of a named key. 0 outside a cluster.
  std::uint8_t replicas = 1;
};

struct Object {
  bool in_memory() const { return extent != memory::kNoExtent && !loading; }

  State state = State::kFree;
  KeyKind kind = KeyKind::kNamed;
  Pin pin = Pin::kNone;
  DiskCopy copy = DiskCopy::kNone;
  bool loading : 1 = false;  // From the disk, into `extent`.
  bool counted_as_kept : 1 = false;
  bool grouped : 1 = false;  // Put atomically with others.
  bool hidden : 1 = false;
  std::uint8_t replicas = 1;
  // That of the last client to put it or to fetch it from the disk. It is not kept on disk.
  NumaNodeId preferred_numa_node = kAnyNumaNode;
  SpaceId space = kNoSpace;
  memory::ExtentId extent = memory::kNoExtent;
  AnchorId anchor = kNoAnchor;
  AnchorId parent = kNoAnchor;
  std::uint64_t version = 0;
};

struct PinRequest {
  Pin pin = Pin::kNone;
  Time soft_until{};
};

struct Occupancy {
  std::uint64_t reserved_bytes = 0;  // Being filled, by a client or from the disk.
  std::uint64_t retired_bytes = 0;
  std::uint64_t kept_bytes = 0;  // Hard-pinned or leased, and not bound for the disk.
  std::uint64_t hard_pinned_objects = 0;
};

// See the fields of these names in NodeOptions.
struct EvictionRules {
  bool evict_soft_pins = true;
  bool evict_from_disk = true;
};

class Catalog {
 public:
  class Observer {
   public:
    virtual ~Observer() = default;
    // `successor` is about to take the key of `slot`. on_copy_unwanted(slot) follows.
    virtual void on_replaced(Slot slot, Slot successor) = 0;
    // No later start may find the object's disk copy, though a reader may still need it.
    virtual void on_copy_unwanted(Slot slot) = 0;
    virtual void on_copy_unused(Slot slot) = 0;
    virtual void on_space_end(SpaceId space) = 0;
  };

  Catalog(index::Writer& index, memory::Allocator& allocator, std::byte* arena,
          const Readers& readers, const MakePolicy& make_policy, Observer& observer);

  const Object& operator[](Slot slot) const { return objects_[slot]; }
  bool is_stored(Slot slot) const {
    return objects_.covers(slot) && objects_[slot].state == State::kStored;
  }
  std::uint64_t size_of(Slot slot) const { return index_.table().entry(slot).size(); }
  bool has_value(Slot slot) const {
    return is_stored(slot) || (objects_.covers(slot) && objects_[slot].state == State::kRetired);
  }
  std::span<std::byte> bytes_of(Slot slot) const {
    return {arena_ + allocator_[objects_[slot].extent].offset, size_of(slot)};
  }
  std::string key_of(Slot slot) const { return index_.table().key_of(slot); }
  std::size_t key_size_of(Slot slot) const { return index_.table().entry(slot).key_size(); }
  // Of its key. The same key has it again for as long as its namespace lasts.
  std::uint64_t fingerprint_of(Slot slot) const;
  Slot highest_slot() const { return index_.highest_slot(); }
  // An object, a placeholder or kNoSlot.
  Slot parent_of(Slot slot) const;
  std::string parent_key_of(Slot slot) const;
  // By a reader or by the disk's I/O. A "no" stays true only if the entry was locked first.
  bool is_held(Slot slot) const;
  // A stored object, or kNoSlot.
  Slot find(const Scope& scope, std::string_view key) const;
  // For the counts of hits and of misses.
  index::Fate origin_of(Slot slot) const {
    return objects_[slot].in_memory() ? index::Fate::kMemory : index::Fate::kDisk;
  }
  index::Fate why_absent(const Scope& scope, std::string_view key) const;
  index::Fate fate_of(const Scope& scope, std::string_view key) const {
    const Slot slot = find(scope, key);
    return slot != kNoSlot ? origin_of(slot) : why_absent(scope, key);
  }

  // Whether the index has the entries that reserve() may need.
  bool has_entries_for(const Scope& scope, std::string_view key, std::string_view parent) const;
  // Takes `extent`. An empty `parent` is none.
  Slot reserve(const Scope& scope, std::string_view key, std::string_view parent,
               std::uint64_t size, memory::ExtentId extent);
  // For a reserved object, or one that is being restored.
  void set_stamp(Slot slot, Stamp stamp, bool grouped) {
    objects_[slot].version = stamp.version;
    objects_[slot].replicas = stamp.replicas;
    objects_[slot].grouped = grouped;
  }
  void set_preferred_numa_node(Slot slot, NumaNodeId node) {
    objects_[slot].preferred_numa_node = node;
  }
  // Ends the reservation either way. False if the key has a value and `overwrite` is not set.
  bool publish(Slot slot, bool overwrite, const PinRequest& pin);
  void discard(Slot slot);
  void unlink(Slot slot, Exit exit);
  // For a hard-pinned object. The store's functions of these names also tell the disk.
  void hide(Slot slot);
  // False if the key has another value, or the namespace has been invalidated.
  bool reveal(Slot slot);
  // Those of an invalidated namespace are among them until they have been freed.
  const std::set<Slot>& hidden() const { return hidden_; }
  // In constant time. Returns how many objects the namespace had.
  std::uint64_t invalidate(std::string_view space);
  void watch(Watcher& watcher) { watchers_.push_back(&watcher); }
  void unwatch(Watcher& watcher) { std::erase(watchers_, &watcher); }
  const std::vector<Watcher*>& watchers() const { return watchers_; }
  // `listener` is told of each stored object that stops being so.
  void on_departure(std::function<void(Slot)> listener) { on_departure_ = std::move(listener); }
  // Frees the retired objects whose readers have left.
  void collect_retired();
  bool has_retired() const { return !retired_.empty(); }
  // The value's bytes are now in `extent`. Its entry must be locked.
  void rehome(Slot slot, memory::ExtentId extent);

  // An object that is on disk only. Unless hidden, it replaces any other under its key.
  Slot restore(const Scope& scope, std::string_view key, std::string_view parent,
               std::uint64_t size, const PinRequest& pin, bool hidden);
  void set_copy(Slot slot, DiskCopy copy);
  // Each needs the other tier to have the object. The first fails if it is held.
  bool drop_memory_copy(Slot slot, Exit exit);
  void drop_disk_copy(Slot slot, Exit exit);
  // The disk copy of an object that is in memory is in doubt, and will be written again.
  void revoke_disk_copy(Slot slot);
  void begin_load(Slot slot, memory::ExtentId extent);
  void end_load(Slot slot, LoadOutcome outcome);

  void set_pin(Slot slot, const PinRequest& pin);
  // Unpins the object whose soft pin ends first, if it has ended.
  bool expire_soft_pin(Time now);
  // Of a soft pin or a lookup lease.
  Time next_expiry() const;
  Time soft_until(Slot slot) const { return Time(Clock::duration(soft_pins_.priority(slot))); }

  // Until then the key is evicted last, whatever value it has.
  void lease_for_lookup(Slot slot, Time until);
  Time lookup_lease_end(Slot slot) const;
  bool expire_lookup_lease(Time now);

  // Anchors are made on demand, and live while they have children or leases.
  AnchorId add_child(Slot parent);
  void remove_child(AnchorId id);
  AnchorId add_lease(Slot slot);
  void remove_lease(AnchorId id);
  bool is_leased(Slot slot) const;
  std::uint32_t children_of(Slot slot) const {
    return objects_[slot].anchor != kNoAnchor ? anchors_[objects_[slot].anchor].children : 0;
  }

  // Set them before any object is stored.
  void set_eviction_rules(const EvictionRules& rules) { eviction_rules_ = rules; }
  // It has a soft pin or a lookup lease.
  bool is_evicted_last(Slot slot) const {
    return objects_[slot].pin == Pin::kSoft || lookup_leases_.contains(slot);
  }
  // Tells the policies whether, and how readily, the object may be evicted; and of a use.
  void rank(Slot slot);
  void touch(Slot slot);

  EvictionPolicy& memory_policy() { return *memory_policy_; }
  EvictionPolicy& disk_policy() { return *disk_policy_; }
  Quotas& quotas() { return quotas_; }
  const Quotas& quotas() const { return quotas_; }
  Spaces& spaces() { return spaces_; }
  const Spaces& spaces() const { return spaces_; }
  const Occupancy& occupancy() const { return occupancy_; }
  std::uint64_t soft_pinned_objects() const { return soft_pins_.size(); }

 private:
  struct Anchor {
    Slot slot = kNoSlot;  // The stored object or the placeholder; none once the key is forgotten.
    std::uint32_t children = 0;
    std::uint32_t leases : 31 = 0;
    bool had_stored_child : 1 = false;
  };

  std::uint64_t footprint_of(Slot slot) const {
    return objects_[slot].extent != memory::kNoExtent ? footprint(size_of(slot)) : 0;
  }
  eviction::Item item_of(Slot slot) const {
    return {slot, parent_of(slot), fingerprint_of(slot), footprint(size_of(slot))};
  }
  Slot create(const Object& object, std::string_view key, std::uint64_t size);
  Slot create_placeholder(SpaceId space, std::string_view key);
  void free(Slot slot);
  void link_in_place_of(Slot slot, Slot twin);
  void leave_placeholder(Slot slot);
  void list_as_hidden(Slot slot, bool hidden);
  void withdraw(Slot slot, Exit exit);
  void enter(Slot slot, Tier tier, Entrance entrance);
  void leave(Slot slot, Tier tier, Exit exit, bool gone);
  EvictionPolicy& policy_of(Tier tier) {
    return tier == Tier::kMemory ? *memory_policy_ : *disk_policy_;
  }
  void set_kept(Slot slot, bool kept);
  void drop_parent(Slot slot);
  bool descends_from(AnchorId descendant, AnchorId ancestor) const;

  AnchorId anchor_of(Slot slot);
  void move_anchor(Slot from, Slot to);
  void settle_anchor(AnchorId id);

  index::Writer& index_;
  memory::Allocator& allocator_;
  std::byte* arena_;
  const Readers& readers_;
  std::unique_ptr<EvictionPolicy> memory_policy_;
  std::unique_ptr<EvictionPolicy> disk_policy_;
  Quotas quotas_;
  Observer& observer_;
  std::function<void(Slot)> on_departure_;
  std::vector<Watcher*> watchers_;
  Spaces spaces_;
  ChunkedArray<Object> objects_;
  Slab<Anchor> anchors_;
  SlotHeap soft_pins_;  // These two are by the time that they end.
  SlotHeap lookup_leases_;
  EvictionRules eviction_rules_;
  std::vector<Slot> retired_;
  std::set<Slot> hidden_;
  Occupancy occupancy_;
};

}  // namespace tiffin::store

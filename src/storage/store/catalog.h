// Performs the transitions between the states of an object. The Catalog is private to this folder:
// other code reads the ObjectTable and makes changes through the Store.
//
//   reserved --publish--> stored --unlink--> retired --last reader leaves--> free
//
// - Lookups find only stored objects. Existing readers may still read a retired one.
// - A hidden object is stored and hard-pinned but not linked in the index. Its key is free for
//   other values, and watchers see it as removed.
// - A slot holds one value. A key's children and leases survive an overwrite, in its KeyState.
// - An absent block that has children keeps a placeholder in the index, so that its chain is
//   reconnected when the block is stored, in whatever order the blocks arrive.
// - A stored object is in memory, on disk or both, and each tier has its own eviction policy. The
//   last copy of a parent is never evicted, even if its child is only reserved.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <deque>
#include <functional>
#include <string_view>
#include <vector>

#include "storage/store/object_table.h"
#include "storage/store/readers.h"
#include "storage/store/tiers.h"
#include "storage/store/work_budget.h"

namespace tiffin::store {

enum class LoadOutcome : std::uint8_t {
  kLoaded,
  kFailed,   // The object stays on disk.
  kCorrupt,  // The object is removed.
};

class Catalog {
 public:
  class Observer {
   public:
    virtual ~Observer() = default;
    // `successor` is about to take the key of `slot`. on_disk_copy_removed(slot) follows.
    virtual void on_replaced(Slot slot, Slot successor) = 0;
    // The disk copy must not be restored after a restart, but a reader may still need its payload.
    virtual void on_disk_copy_removed(Slot slot) = 0;
    virtual void on_disk_copy_released(Slot slot) = 0;
    virtual void on_namespace_end(NamespaceId ns) = 0;
  };

  Catalog(shm::Writer& index, memory::Allocator& allocator, std::byte* arena,
          const Readers& readers, const PolicyFactory& make_policy, Observer& observer);

  const ObjectTable& objects() const { return objects_; }
  Tiers& tiers() { return tiers_; }
  const ExpiryQueue& soft_pins() const { return soft_pins_; }
  const ExpiryQueue& lookup_leases() const { return lookup_leases_; }
  // Whether a reader, disk I/O or a move uses the object. False stays valid only if its entry is
  // locked.
  bool is_referenced(Slot slot) const;

  // Whether the index has enough free entries for reserve().
  bool has_entries_for(const Scope& scope, std::string_view key, std::string_view parent) const;
  // The object takes ownership of `extent`. An empty `parent` means that it has none.
  Slot reserve(const Scope& scope, std::string_view key, std::string_view parent,
               std::uint64_t size, memory::ExtentId extent);
  void set_cluster_version(Slot slot, ClusterVersion cluster_version, bool grouped) {
    objects_[slot].version = cluster_version.version;
    objects_[slot].replicas = cluster_version.replicas;
    objects_[slot].grouped = grouped;
  }
  void set_preferred_numa_node(Slot slot, NumaNodeId node) {
    objects_[slot].preferred_numa_node = node;
  }
  void set_element_bytes(Slot slot, unsigned bytes) {
    objects_[slot].element_bytes_log2 = static_cast<unsigned>(std::countr_zero(bytes)) & 3U;
  }
  void set_put_time(Slot slot, PutTime time) { objects_.set_put_time(slot, time); }
  void mark_as_from_client(Slot slot) { objects_[slot].is_from_client = true; }
  // Stores a reserved object. If the key exists and not `overwrite`, discards it and returns false.
  bool publish(Slot slot, bool overwrite, const PinRequest& pin);
  void discard(Slot slot);
  void unlink(Slot slot, RemovalReason reason);
  // Only for a hard-pinned object. Store::hide() and Store::reveal() also update the disk.
  void hide(Slot slot);
  // Fails if the key has another value or the namespace has been invalidated.
  bool reveal(Slot slot);
  // Takes constant time for each namespace. Returns the number of objects that they had.
  std::uint64_t invalidate(const NamespaceSet& namespaces);
  // Moves the slot's charge to the quota that covers it now. It accepts any number as `slot`.
  void update_charge(Slot slot);
  void retain_namespace(std::string_view ns) {
    objects_.namespaces().retain(objects_.namespaces().find_or_create(ns));
  }
  void set_unlink_listener(std::function<void(Slot)> listener) {
    unlink_listener_ = std::move(listener);
  }
  // Frees the retired objects whose readers have left. If there are many, it checks only some, and
  // continue_collecting() checks more. That returns whether all have been checked.
  void collect_retired();
  bool continue_collecting(WorkBudget& budget);
  bool has_retired() const { return !retired_.empty(); }
  // Records that the value's bytes have moved to `extent`. Its index entry must be locked.
  void set_extent(Slot slot, memory::ExtentId extent);
  ValueMove& move() { return objects_.move(); }

  // Adds an object that is only on disk. Unless it is hidden, it replaces the key's current value.
  Slot restore(const Scope& scope, std::string_view key, std::string_view parent,
               std::uint64_t size, const PinRequest& pin, bool hidden);
  bool grow_index_towards(std::uint64_t entries) { return index_.grow_towards(entries); }
  void set_copy(Slot slot, DiskCopy copy);
  // Each requires a copy in the other tier. drop_memory_copy() fails if the object is referenced.
  bool drop_memory_copy(Slot slot, RemovalReason reason);
  void drop_disk_copy(Slot slot, RemovalReason reason);
  // Marks the disk copy of an object in memory as invalid, so that it can be written again.
  void revoke_disk_copy(Slot slot);
  void begin_load(Slot slot, memory::ExtentId extent);
  void end_load(Slot slot, LoadOutcome outcome);

  void set_pin(Slot slot, const PinRequest& pin);
  // Protects the key from eviction until `until`, even if its value is replaced.
  void lease_for_lookup(Slot slot, Time until);
  // Ends one soft pin or lookup lease that has expired. Returns false if none has.
  bool expire_one(Time now);
  Time next_expiry() const {
    return std::min(soft_pins_.next_expiry(), lookup_leases_.next_expiry());
  }

  // These create the KeyState on demand, and free it when it has neither children nor leases.
  KeyStateId add_child(Slot parent);
  void remove_child(KeyStateId id);
  KeyStateId add_lease(Slot slot);
  void remove_lease(KeyStateId id);
  std::uint32_t leases_on(KeyStateId id) { return objects_.key_states()[id].leases; }

 private:
  Slot create_placeholder(NamespaceId ns, std::string_view key);
  void free(Slot slot);
  void link_in_place_of(Slot slot, Slot existing);
  void leave_placeholder(Slot slot);
  void remove_from_index(Slot slot, RemovalReason reason);
  void drop_parent(Slot slot);
  void update_key_state(KeyStateId id);

  shm::Writer& index_;
  memory::Allocator& allocator_;
  const Readers& readers_;
  Observer& observer_;
  std::function<void(Slot)> unlink_listener_;
  ObjectTable objects_;
  ExpiryQueue soft_pins_;
  ExpiryQueue lookup_leases_;
  Tiers tiers_;
  std::deque<Slot> retired_;
  std::size_t unchecked_retired_ = 0;  // They are the first of `retired_`.
};

}  // namespace tiffin::store

// The transitions between the states of an object. The Catalog is private to this folder: other
// code reads the ObjectTable and makes changes through the Store.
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

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "storage/store/object_table.h"
#include "storage/store/readers.h"
#include "storage/store/tiers.h"

namespace tiffin::store {

enum class LoadOutcome : std::uint8_t {
  kLoaded,
  kFailed,   // The object stays on disk.
  kDamaged,  // That ends the object.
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

  const ObjectTable& objects() const { return objects_; }
  Tiers& tiers() { return tiers_; }
  const ExpiryQueue& soft_pins() const { return soft_pins_; }
  const ExpiryQueue& lookup_leases() const { return lookup_leases_; }
  // By a reader or by the disk's I/O. A "no" stays true only if the entry was locked first.
  bool is_held(Slot slot) const;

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
  // In constant time. Returns how many objects the namespace had.
  std::uint64_t invalidate(std::string_view space);
  // Keeps the namespace, and so the fingerprints of its keys, even while it has no objects.
  void retain_namespace(std::string_view space) {
    objects_.spaces().retain(objects_.spaces().find_or_create(space));
  }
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
  // Until then the key is evicted last, whatever value it has.
  void lease_for_lookup(Slot slot, Time until);
  // Ends one soft pin or lookup lease that has expired. Returns false if none has.
  bool expire_one(Time now);
  Time next_expiry() const {
    return std::min(soft_pins_.next_expiry(), lookup_leases_.next_expiry());
  }

  // Anchors are made on demand, and live while they have children or leases.
  AnchorId add_child(Slot parent);
  void remove_child(AnchorId id);
  AnchorId add_lease(Slot slot);
  void remove_lease(AnchorId id);

 private:
  Slot create_placeholder(SpaceId space, std::string_view key);
  void free(Slot slot);
  void link_in_place_of(Slot slot, Slot twin);
  void leave_placeholder(Slot slot);
  void withdraw(Slot slot, Exit exit);
  void drop_parent(Slot slot);
  void settle_anchor(AnchorId id);

  index::Writer& index_;
  memory::Allocator& allocator_;
  const Readers& readers_;
  Observer& observer_;
  std::function<void(Slot)> on_departure_;
  ObjectTable objects_;
  ExpiryQueue soft_pins_;
  ExpiryQueue lookup_leases_;
  Tiers tiers_;
  std::vector<Slot> retired_;
};

}  // namespace tiffin::store

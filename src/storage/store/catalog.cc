#include "storage/store/catalog.h"

#include <utility>

namespace tiffin::store {

Catalog::Catalog(index::Writer& index, memory::Allocator& allocator, std::byte* arena,
                 const Readers& readers, const MakePolicy& make_policy, Observer& observer)
    : index_(index),
      allocator_(allocator),
      readers_(readers),
      observer_(observer),
      objects_(index, allocator, arena,
               [&observer](SpaceId space) { observer.on_space_end(space); }),
      tiers_(objects_, index, lookup_leases_, make_policy) {
  tiers_.policy_of(Tier::kMemory).expect(allocator.capacity());
}

bool Catalog::is_held(Slot slot) const {
  return objects_[slot].copy == DiskCopy::kWriting || objects_[slot].loading || readers_.hold(slot);
}

bool Catalog::has_entries_for(const Scope& scope, std::string_view key,
                              std::string_view parent) const {
  // The object, its parent's placeholder and the namespace's name.
  return index_.has_room(3, index::cells_for(key.size()) + index::cells_for(parent.size()) +
                                index::cells_for(scope.space.size()));
}

Slot Catalog::reserve(const Scope& scope, std::string_view key, std::string_view parent,
                      std::uint64_t size, memory::ExtentId extent) {
  const SpaceId space = objects_.spaces().find_or_create(scope.space);
  const Slot slot = objects_.create(
      {.state = State::kReserved, .kind = scope.kind, .space = space, .extent = extent}, key, size);
  if (extent != memory::kNoExtent) allocator_.set_owner(extent, slot);
  objects_.occupancy().reserved_bytes += objects_.footprint_of(slot);
  tiers_.quotas().charge(slot, scope.space, footprint(size));
  if (!parent.empty()) {
    const Slot known = index_.find(objects_.spaces().domain(space, KeyKind::kBlock), parent);
    objects_[slot].parent = add_child(known != kNoSlot ? known : create_placeholder(space, parent));
  }
  return slot;
}

bool Catalog::publish(Slot slot, bool overwrite, const PinRequest& pin) {
  Object& object = objects_[slot];
  if (!objects_.spaces().is_valid(object.space)) {
    // The put began before the invalidation, so it counts as stored and then invalidated.
    discard(slot);
    return true;
  }
  const Slot twin = object.hidden ? kNoSlot : index_.find_twin(slot);
  if (objects_.is_stored(twin) && !overwrite) {
    tiers_.touch(twin);
    discard(slot);
    return false;
  }

  const index::Writer::Change change(index_);
  const Time looked_up_until = lookup_leases_.expiry_of(twin);
  if (!object.hidden) link_in_place_of(slot, twin);
  object.state = State::kStored;
  objects_.occupancy().reserved_bytes -= objects_.footprint_of(slot);
  objects_.spaces().add_member(object.space, slot);
  if (object.hidden) objects_.list_as_hidden(slot, true);
  if (tiers_.quotas().covers(slot)) tiers_.quotas().admit(tiers_.item_of(slot));
  if (object.in_memory()) {
    tiers_.enter(slot, Tier::kMemory, Entrance::kPut);
  } else {
    tiers_.enter(slot, Tier::kDisk, Entrance::kRestored);
  }
  set_pin(slot, pin);
  lease_for_lookup(slot, looked_up_until);
  return true;
}

void Catalog::discard(Slot slot) {
  objects_.occupancy().reserved_bytes -= objects_.footprint_of(slot);
  drop_parent(slot);
  free(slot);
}

void Catalog::unlink(Slot slot, Exit exit) {
  const index::Writer::Change change(index_);
  leave_placeholder(slot);
  withdraw(slot, objects_.is_invalidated(slot) ? Exit::kInvalidated : exit);
}

void Catalog::hide(Slot slot) {
  Object& object = objects_[slot];
  const index::Writer::Change change(index_);
  leave_placeholder(slot);
  index_.unlink(slot);
  if (on_departure_) on_departure_(slot);
  const bool on_disk = object.copy == DiskCopy::kWritten;
  for (Watcher* watcher : tiers_.watchers()) {
    if (object.in_memory()) watcher->on_exit(slot, Tier::kMemory, Exit::kStale, !on_disk);
    if (on_disk) watcher->on_exit(slot, Tier::kDisk, Exit::kStale, true);
  }
  object.hidden = true;
  objects_.list_as_hidden(slot, true);
  lookup_leases_.erase(slot);
  tiers_.rank(slot);
}

bool Catalog::reveal(Slot slot) {
  Object& object = objects_[slot];
  const Slot twin = index_.find_twin(slot);
  if (objects_.is_stored(twin) || !objects_.spaces().is_valid(object.space)) return false;
  const index::Writer::Change change(index_);
  link_in_place_of(slot, twin);
  object.hidden = false;
  objects_.list_as_hidden(slot, false);
  for (Watcher* watcher : tiers_.watchers()) {
    if (object.copy == DiskCopy::kWritten)
      watcher->on_enter(slot, Tier::kDisk, Entrance::kRestored);
    if (object.in_memory()) watcher->on_enter(slot, Tier::kMemory, Entrance::kRestored);
  }
  return true;
}

void Catalog::link_in_place_of(Slot slot, Slot twin) {
  const Object& object = objects_[slot];
  if (twin != kNoSlot) {
    if (objects_.is_stored(twin)) observer_.on_replaced(twin, slot);
    objects_.anchors().move(twin, slot);
    withdraw(twin, Exit::kReplaced);
  }
  // Blocks in a cycle would protect each other from eviction forever.
  if (objects_.anchors().descends_from(object.parent, object.anchor)) drop_parent(slot);
  if (object.parent != kNoAnchor) objects_.anchors()[object.parent].had_stored_child = true;
  index_.link(slot);
}

// Detaches the object's KeyState. If the key has children, a new placeholder takes it over.
void Catalog::leave_placeholder(Slot slot) {
  const Object& object = objects_[slot];
  if (object.anchor == kNoAnchor) return;
  const std::string key = index_.table().key_of(slot);
  const bool awaited = objects_.anchors()[object.anchor].children > 0 &&
                       objects_.spaces().is_valid(object.space) &&
                       index_.has_room(1, index::cells_for(key.size()));
  objects_.anchors().move(slot, awaited ? create_placeholder(object.space, key) : kNoSlot);
}

std::uint64_t Catalog::invalidate(std::string_view space) {
  const SpaceId id = objects_.spaces().find(space);
  if (id == kNoSpace) return 0;
  for (Watcher* watcher : tiers_.watchers()) watcher->on_invalidate(space);
  return objects_.spaces().invalidate(id);
}

void Catalog::collect_retired() {
  std::erase_if(retired_, [&](Slot slot) {
    if (is_held(slot)) return false;
    objects_.occupancy().retired_bytes -= objects_.footprint_of(slot);
    free(slot);
    return true;
  });
}

void Catalog::rehome(Slot slot, memory::ExtentId extent) {
  objects_[slot].extent = extent;
  allocator_.set_owner(extent, slot);
  index_.table().entry(slot).offset.set(allocator_[extent].offset);
}

void Catalog::set_pin(Slot slot, const PinRequest& pin) {
  Object& object = objects_[slot];
  if (object.pin == Pin::kHard) --objects_.occupancy().hard_pinned_objects;
  if (pin.pin == Pin::kHard) ++objects_.occupancy().hard_pinned_objects;
  object.pin = pin.pin;
  if (pin.pin == Pin::kSoft) {
    soft_pins_.set(slot, pin.soft_until);
  } else {
    soft_pins_.erase(slot);
  }
  tiers_.rank(slot);
}

void Catalog::lease_for_lookup(Slot slot, Time until) {
  if (until <= lookup_leases_.expiry_of(slot)) return;
  lookup_leases_.set(slot, until);
  tiers_.rank(slot);
}

bool Catalog::expire_one(Time now) {
  if (const Slot pinned = soft_pins_.first_expired(now); pinned != kNoSlot) {
    set_pin(pinned, {});
    return true;
  }
  const Slot leased = lookup_leases_.first_expired(now);
  if (leased == kNoSlot) return false;
  lookup_leases_.erase(leased);
  tiers_.rank(leased);
  return true;
}

AnchorId Catalog::add_child(Slot parent) {
  const AnchorId id = objects_.anchors().find_or_create(parent);
  ++objects_.anchors()[id].children;
  settle_anchor(id);
  return id;
}

void Catalog::remove_child(AnchorId id) {
  --objects_.anchors()[id].children;
  settle_anchor(id);
}

AnchorId Catalog::add_lease(Slot slot) {
  const AnchorId id = objects_.anchors().find_or_create(slot);
  ++objects_.anchors()[id].leases;
  settle_anchor(id);
  return id;
}

void Catalog::remove_lease(AnchorId id) {
  --objects_.anchors()[id].leases;
  settle_anchor(id);
}

Slot Catalog::create_placeholder(SpaceId space, std::string_view key) {
  const Slot slot = objects_.create(
      {.state = State::kPlaceholder, .kind = KeyKind::kBlock, .space = space}, key, 0);
  index_.link(slot);
  return slot;
}

void Catalog::free(Slot slot) {
  observer_.on_copy_unused(slot);
  tiers_.quotas().release(slot, footprint(objects_.size_of(slot)));
  const Object object = std::exchange(objects_[slot], {});
  if (object.extent != memory::kNoExtent) allocator_.release(object.extent);
  index_.recycle(slot);
  objects_.spaces().release(object.space);
}

// Removes a stored object or a placeholder from the index. Its KeyState must be detached already.
void Catalog::withdraw(Slot slot, Exit exit) {
  Object& object = objects_[slot];
  if (object.hidden) {
    objects_.list_as_hidden(slot, false);
  } else {
    index_.unlink(slot);
  }
  if (object.state == State::kPlaceholder) {
    free(slot);
    return;
  }
  observer_.on_copy_unwanted(slot);
  if (on_departure_ && !object.hidden) on_departure_(slot);
  if (object.pin != Pin::kNone) set_pin(slot, {});
  lookup_leases_.erase(slot);
  tiers_.set_kept(slot, false);
  const bool on_disk = object.copy == DiskCopy::kWritten;
  if (object.in_memory()) tiers_.leave(slot, Tier::kMemory, exit, !on_disk);
  if (on_disk) tiers_.leave(slot, Tier::kDisk, exit, true);
  if (tiers_.quotas().covers(slot))
    tiers_.quotas().forget(tiers_.item_of(slot), exit == Exit::kQuota);
  objects_.spaces().remove_member(object.space, slot);
  object.state = State::kRetired;
  drop_parent(slot);
  if (is_held(slot)) {
    if (object.in_memory()) objects_.occupancy().retired_bytes += objects_.footprint_of(slot);
    retired_.push_back(slot);
  } else {
    free(slot);
  }
}

void Catalog::drop_parent(Slot slot) {
  const AnchorId parent = std::exchange(objects_[slot].parent, kNoAnchor);
  if (parent != kNoAnchor) remove_child(parent);
}

void Catalog::settle_anchor(AnchorId id) {
  const Anchor anchor = objects_.anchors()[id];
  const bool unused = anchor.children == 0 && anchor.leases == 0;
  if (anchor.slot != kNoSlot) {
    if (objects_[anchor.slot].state == State::kPlaceholder && anchor.children == 0) {
      objects_.anchors().move(anchor.slot, kNoSlot);
      withdraw(anchor.slot, Exit::kRemoved);
    } else if (unused) {
      objects_.anchors().move(anchor.slot, kNoSlot);
    }
    if (objects_.is_stored(anchor.slot)) tiers_.rank(anchor.slot);
  }
  if (unused) objects_.anchors().erase(id);
}

}  // namespace tiffin::store

#include "storage/store/catalog.h"

#include <utility>

namespace tiffin::store {

Catalog::Catalog(shm::Writer& index, memory::Allocator& allocator, std::byte* arena,
                 const Readers& readers, const PolicyFactory& make_policy, Observer& observer)
    : index_(index),
      allocator_(allocator),
      readers_(readers),
      observer_(observer),
      objects_(index, allocator, arena,
               [&observer](NamespaceId ns) { observer.on_namespace_end(ns); }),
      tiers_(objects_, index, lookup_leases_, make_policy) {
  tiers_.policy_of(Tier::kMemory).set_capacity_hint(allocator.capacity());
}

bool Catalog::is_referenced(Slot slot) const {
  return objects_[slot].copy == DiskCopy::kWriting || objects_[slot].loading ||
         slot == objects_.moving() || readers_.is_referenced(slot);
}

bool Catalog::has_entries_for(const Scope& scope, std::string_view key,
                              std::string_view parent) const {
  // The object, its parent's placeholder and the namespace's name.
  return index_.has_capacity(3, shm::cells_for(key.size()) + shm::cells_for(parent.size()) +
                                    shm::cells_for(scope.namespace_name.size()));
}

Slot Catalog::reserve(const Scope& scope, std::string_view key, std::string_view parent,
                      std::uint64_t size, memory::ExtentId extent) {
  NamespaceId ns = objects_.find_namespace(scope.namespace_name);
  if (ns == kNoNamespace) ns = objects_.namespaces().find_or_create(scope.namespace_name);
  const Slot slot = objects_.create(
      {.state = State::kReserved, .kind = scope.kind, .namespace_id = ns, .extent = extent}, key,
      size);
  if (extent != memory::kNoExtent) allocator_.set_owner(extent, slot);
  objects_.occupancy().reserved_bytes += objects_.footprint_of(slot);
  tiers_.quotas().charge(slot, scope.namespace_name, footprint(size));
  if (!parent.empty()) {
    const Slot known = index_.find(objects_.namespaces().domain(ns, KeyKind::kBlock), parent);
    objects_[slot].parent = add_child(known != kNoSlot ? known : create_placeholder(ns, parent));
  }
  return slot;
}

bool Catalog::publish(Slot slot, bool overwrite, const PinRequest& pin) {
  Object& object = objects_[slot];
  if (objects_.is_invalidated(slot)) {
    // The put began before the invalidation, so it counts as stored and then invalidated.
    discard(slot);
    return true;
  }
  const Slot existing = object.hidden ? kNoSlot : index_.find_same_key(slot);
  if (objects_.is_stored(existing) && !overwrite) {
    tiers_.touch(existing);
    discard(slot);
    return false;
  }

  const shm::Writer::Transaction change(index_);
  const Time looked_up_until = lookup_leases_.expiry_of(existing);
  if (!object.hidden) link_in_place_of(slot, existing);
  object.state = State::kStored;
  objects_.occupancy().reserved_bytes -= objects_.footprint_of(slot);
  objects_.namespaces().add_member(object.namespace_id, slot);
  if (object.hidden) objects_.track_hidden(slot, true);
  if (tiers_.quotas().covers(slot)) tiers_.quotas().admit(tiers_.item_of(slot));
  if (object.in_memory()) {
    tiers_.insert(slot, Tier::kMemory, InsertReason::kPut);
  } else {
    tiers_.insert(slot, Tier::kDisk, InsertReason::kRestored);
  }
  set_pin(slot, pin);
  if (looked_up_until != Time()) lease_for_lookup(slot, looked_up_until);
  return true;
}

void Catalog::discard(Slot slot) {
  objects_.occupancy().reserved_bytes -= objects_.footprint_of(slot);
  drop_parent(slot);
  free(slot);
}

void Catalog::unlink(Slot slot, RemovalReason reason) {
  const shm::Writer::Transaction change(index_);
  leave_placeholder(slot);
  remove_from_index(slot, objects_.is_invalidated(slot) ? RemovalReason::kInvalidated : reason);
}

void Catalog::hide(Slot slot) {
  Object& object = objects_[slot];
  const shm::Writer::Transaction change(index_);
  leave_placeholder(slot);
  index_.unlink(slot);
  if (unlink_listener_) unlink_listener_(slot);
  const bool on_disk = object.copy == DiskCopy::kWritten;
  for (Watcher* watcher : tiers_.watchers()) {
    if (object.in_memory())
      watcher->on_remove(slot, Tier::kMemory, RemovalReason::kStale, !on_disk);
    if (on_disk) watcher->on_remove(slot, Tier::kDisk, RemovalReason::kStale, true);
  }
  object.hidden = true;
  objects_.track_hidden(slot, true);
  lookup_leases_.erase(slot);
  tiers_.update_evictability(slot);
}

bool Catalog::reveal(Slot slot) {
  Object& object = objects_[slot];
  const Slot existing = index_.find_same_key(slot);
  if (objects_.is_stored(existing) || objects_.is_invalidated(slot)) return false;
  const shm::Writer::Transaction change(index_);
  link_in_place_of(slot, existing);
  object.hidden = false;
  objects_.track_hidden(slot, false);
  for (Watcher* watcher : tiers_.watchers()) {
    if (object.copy == DiskCopy::kWritten)
      watcher->on_insert(slot, Tier::kDisk, InsertReason::kRestored);
    if (object.in_memory()) watcher->on_insert(slot, Tier::kMemory, InsertReason::kRestored);
  }
  return true;
}

void Catalog::link_in_place_of(Slot slot, Slot existing) {
  const Object& object = objects_[slot];
  if (existing != kNoSlot) {
    if (objects_.is_stored(existing)) observer_.on_replaced(existing, slot);
    objects_.key_states().move(existing, slot);
    remove_from_index(existing, RemovalReason::kReplaced);
  }
  // Blocks in a cycle would protect each other from eviction forever.
  if (objects_.key_states().descends_from(object.parent, object.key_state)) drop_parent(slot);
  if (object.parent != kNoKeyState) objects_.key_states()[object.parent].had_stored_child = true;
  index_.link(slot);
}

// Detaches the object's KeyState. If the key has children, a new placeholder takes it over.
void Catalog::leave_placeholder(Slot slot) {
  const Object& object = objects_[slot];
  if (object.key_state == kNoKeyState) return;
  const std::string key = index_.table().key_of(slot);
  const bool needs_placeholder = objects_.key_states()[object.key_state].children > 0 &&
                                 !objects_.is_invalidated(slot) &&
                                 index_.has_capacity(1, shm::cells_for(key.size()));
  objects_.key_states().move(
      slot, needs_placeholder ? create_placeholder(object.namespace_id, key) : kNoSlot);
}

std::uint64_t Catalog::invalidate(const NamespaceSet& namespaces) {
  std::uint64_t count = 0;
  for (const NamespaceId id : objects_.namespaces().find_all(namespaces)) {
    const std::string name = objects_.namespaces().name_of(id);
    for (Watcher* watcher : tiers_.watchers()) watcher->on_invalidate(name);
    count += objects_.namespaces().invalidate(id);
  }
  return count;
}

// An invalidated object has no namespace, and keeps its charge until it is freed.
void Catalog::update_charge(Slot slot) {
  if (!(objects_.has_value(slot) || objects_.is_reserved(slot)) || objects_.is_invalidated(slot))
    return;
  Quotas& quotas = tiers_.quotas();
  const std::string ns = objects_.namespace_of(slot);
  if (quotas.find(ns) == quotas.account_of(slot)) return;
  const eviction::Item item = tiers_.item_of(slot);
  if (objects_.is_stored(slot) && quotas.covers(slot)) quotas.remove(item, false);
  quotas.release(slot, item.bytes);
  quotas.charge(slot, ns, item.bytes);
  if (!objects_.is_stored(slot) || !quotas.covers(slot)) return;
  quotas.admit(item);
  tiers_.update_evictability(slot);
}

void Catalog::collect_retired() {
  unchecked_retired_ = retired_.size();
  WorkBudget budget;
  continue_collecting(budget);
}

bool Catalog::continue_collecting(WorkBudget& budget) {
  for (; unchecked_retired_ > 0 && !budget.is_spent(); --unchecked_retired_, budget.spend()) {
    const Slot slot = retired_.front();
    retired_.pop_front();
    if (is_referenced(slot)) {
      retired_.push_back(slot);
    } else {
      objects_.occupancy().retired_bytes -= objects_.footprint_of(slot);
      free(slot);
    }
  }
  return unchecked_retired_ == 0;
}

void Catalog::set_extent(Slot slot, memory::ExtentId extent) {
  objects_[slot].extent = extent;
  allocator_.set_owner(extent, slot);
  index_.table().entry(slot).offset.set(allocator_[extent].offset);
}

void Catalog::set_pin(Slot slot, const PinRequest& pin) {
  Object& object = objects_[slot];
  if (object.pin == Pin::kHard) --objects_.occupancy().hard_pinned_objects;
  if (pin.pin == Pin::kHard) ++objects_.occupancy().hard_pinned_objects;
  if (object.pin == Pin::kSoft) objects_.occupancy().soft_pinned_bytes -= objects_.size_of(slot);
  if (pin.pin == Pin::kSoft) objects_.occupancy().soft_pinned_bytes += objects_.size_of(slot);
  object.pin = pin.pin;
  if (pin.pin == Pin::kSoft) {
    soft_pins_.set(slot, pin.soft_until);
  } else if (soft_pins_.size() > 0) {
    soft_pins_.erase(slot);
  }
  tiers_.update_evictability(slot);
}

void Catalog::lease_for_lookup(Slot slot, Time until) {
  if (until <= lookup_leases_.expiry_of(slot)) return;
  lookup_leases_.set(slot, until);
  tiers_.update_evictability(slot);
}

bool Catalog::expire_one(Time now) {
  if (const Slot pinned = soft_pins_.first_expired(now); pinned != kNoSlot) {
    set_pin(pinned, {});
    return true;
  }
  const Slot leased = lookup_leases_.first_expired(now);
  if (leased == kNoSlot) return false;
  lookup_leases_.erase(leased);
  tiers_.update_evictability(leased);
  return true;
}

KeyStateId Catalog::add_child(Slot parent) {
  const KeyStateId id = objects_.key_states().find_or_create(parent);
  ++objects_.key_states()[id].children;
  update_key_state(id);
  return id;
}

void Catalog::remove_child(KeyStateId id) {
  --objects_.key_states()[id].children;
  update_key_state(id);
}

KeyStateId Catalog::add_lease(Slot slot) {
  const KeyStateId id = objects_.key_states().find_or_create(slot);
  ++objects_.key_states()[id].leases;
  update_key_state(id);
  return id;
}

void Catalog::remove_lease(KeyStateId id) {
  --objects_.key_states()[id].leases;
  update_key_state(id);
}

Slot Catalog::create_placeholder(NamespaceId ns, std::string_view key) {
  const Slot slot = objects_.create(
      {.state = State::kPlaceholder, .kind = KeyKind::kBlock, .namespace_id = ns}, key, 0);
  index_.link(slot);
  return slot;
}

void Catalog::free(Slot slot) {
  observer_.on_disk_copy_released(slot);
  tiers_.quotas().release(slot, footprint(objects_.size_of(slot)));
  const Object object = objects_[slot];
  objects_.erase(slot);
  if (object.extent != memory::kNoExtent) allocator_.release(object.extent);
  index_.recycle(slot);
  objects_.namespaces().release(object.namespace_id);
}

// Removes a stored object or a placeholder from the index. Its KeyState must be detached already.
void Catalog::remove_from_index(Slot slot, RemovalReason reason) {
  Object& object = objects_[slot];
  if (object.hidden) {
    objects_.track_hidden(slot, false);
  } else {
    index_.unlink(slot);
  }
  if (object.state == State::kPlaceholder) {
    free(slot);
    return;
  }
  observer_.on_disk_copy_removed(slot);
  if (unlink_listener_ && !object.hidden) unlink_listener_(slot);
  if (object.pin != Pin::kNone) set_pin(slot, {});
  if (lookup_leases_.size() > 0) lookup_leases_.erase(slot);
  tiers_.count_as_unevictable(slot, false);
  const bool on_disk = object.copy == DiskCopy::kWritten;
  if (object.in_memory()) tiers_.remove(slot, Tier::kMemory, reason, !on_disk);
  if (on_disk) tiers_.remove(slot, Tier::kDisk, reason, true);
  if (tiers_.quotas().covers(slot))
    tiers_.quotas().remove(tiers_.item_of(slot), reason == RemovalReason::kQuota);
  objects_.namespaces().remove_member(object.namespace_id, slot);
  object.state = State::kRetired;
  drop_parent(slot);
  if (is_referenced(slot)) {
    if (object.in_memory()) objects_.occupancy().retired_bytes += objects_.footprint_of(slot);
    retired_.push_back(slot);
  } else {
    free(slot);
  }
}

void Catalog::drop_parent(Slot slot) {
  const KeyStateId parent = std::exchange(objects_[slot].parent, kNoKeyState);
  if (parent != kNoKeyState) remove_child(parent);
}

void Catalog::update_key_state(KeyStateId id) {
  const KeyState key_state = objects_.key_states()[id];
  const bool unused = key_state.children == 0 && key_state.leases == 0;
  if (key_state.slot != kNoSlot) {
    if (objects_[key_state.slot].state == State::kPlaceholder && key_state.children == 0) {
      objects_.key_states().move(key_state.slot, kNoSlot);
      remove_from_index(key_state.slot, RemovalReason::kRemoved);
    } else if (unused) {
      objects_.key_states().move(key_state.slot, kNoSlot);
    }
    if (objects_.is_stored(key_state.slot)) tiers_.update_evictability(key_state.slot);
  }
  if (unused) objects_.key_states().erase(id);
}

}  // namespace tiffin::store

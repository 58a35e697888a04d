#include "storage/store/catalog.h"

#include <utility>

namespace tiffin::store {
namespace {

std::uint64_t priority_of(Time end) {
  return static_cast<std::uint64_t>(end.time_since_epoch().count());
}

Time first_end(const SlotHeap& heap) {
  return heap.top() == kNoSlot ? Time::max() : Time(Clock::duration(heap.priority(heap.top())));
}

}  // namespace

Catalog::Catalog(index::Writer& index, memory::Allocator& allocator, std::byte* arena,
                 const Readers& readers, const MakePolicy& make_policy, Observer& observer)
    : index_(index),
      allocator_(allocator),
      arena_(arena),
      readers_(readers),
      memory_policy_(make_policy()),
      disk_policy_(make_policy()),
      quotas_(make_policy),
      observer_(observer),
      spaces_(index, [&observer](SpaceId space) { observer.on_space_end(space); }) {
  memory_policy_->expect(allocator.capacity());
}

// The entry's hash has only 32 bits, so the start of the key is mixed in.
std::uint64_t Catalog::fingerprint_of(Slot slot) const {
  const index::Entry& entry = index_.table().entry(slot);
  std::uint64_t mixed = entry.hash.get();
  for (const auto& word : entry.key) {
    mixed = (mixed * 0x9e3779b97f4a7c15U + word.get()) * 0xbf58476d1ce4e5b9U;
    mixed ^= mixed >> 32U;
  }
  return mixed;
}

Slot Catalog::parent_of(Slot slot) const {
  return objects_[slot].parent != kNoAnchor ? anchors_[objects_[slot].parent].slot : kNoSlot;
}

std::string Catalog::parent_key_of(Slot slot) const {
  return parent_of(slot) != kNoSlot ? key_of(parent_of(slot)) : std::string();
}

bool Catalog::is_held(Slot slot) const {
  return objects_[slot].copy == DiskCopy::kWriting || objects_[slot].loading || readers_.hold(slot);
}

Slot Catalog::find(const Scope& scope, std::string_view key) const {
  const SpaceId space = spaces_.find(scope.space);
  if (space == kNoSpace) return kNoSlot;
  const Slot slot = index_.find(spaces_.domain(space, scope.kind), key);
  return is_stored(slot) ? slot : kNoSlot;
}

index::Fate Catalog::why_absent(const Scope& scope, std::string_view key) const {
  const SpaceId space = spaces_.find(scope.space);
  if (space == kNoSpace) return index::Fate::kAbsent;
  return index_.table().why_absent(index_.table().hash(spaces_.domain(space, scope.kind), key));
}

bool Catalog::has_entries_for(const Scope& scope, std::string_view key,
                              std::string_view parent) const {
  // The object, its parent's placeholder and the namespace's name.
  return index_.has_room(3, index::cells_for(key.size()) + index::cells_for(parent.size()) +
                                index::cells_for(scope.space.size()));
}

Slot Catalog::reserve(const Scope& scope, std::string_view key, std::string_view parent,
                      std::uint64_t size, memory::ExtentId extent) {
  const SpaceId space = spaces_.find_or_create(scope.space);
  const Slot slot = create(
      {.state = State::kReserved, .kind = scope.kind, .space = space, .extent = extent}, key, size);
  if (extent != memory::kNoExtent) allocator_.set_owner(extent, slot);
  occupancy_.reserved_bytes += footprint_of(slot);
  quotas_.charge(slot, scope.space, footprint(size));
  if (!parent.empty()) {
    const Slot known = index_.find(spaces_.domain(space, KeyKind::kBlock), parent);
    objects_[slot].parent = add_child(known != kNoSlot ? known : create_placeholder(space, parent));
  }
  return slot;
}

bool Catalog::publish(Slot slot, bool overwrite, const PinRequest& pin) {
  Object& object = objects_[slot];
  if (!spaces_.is_valid(object.space)) {
    // The put began before the invalidation, so it counts as stored and then invalidated.
    discard(slot);
    return true;
  }
  const Slot twin = object.hidden ? kNoSlot : index_.find_twin(slot);
  if (is_stored(twin) && !overwrite) {
    touch(twin);
    discard(slot);
    return false;
  }

  const index::Writer::Change change(index_);
  const Time looked_up_until = lookup_lease_end(twin);
  if (!object.hidden) link_in_place_of(slot, twin);
  object.state = State::kStored;
  occupancy_.reserved_bytes -= footprint_of(slot);
  spaces_.add_member(object.space, slot);
  if (object.hidden) list_as_hidden(slot, true);
  if (quotas_.covers(slot)) quotas_.admit(item_of(slot));
  if (object.in_memory()) {
    enter(slot, Tier::kMemory, Entrance::kPut);
  } else {
    enter(slot, Tier::kDisk, Entrance::kRestored);
  }
  set_pin(slot, pin);
  lease_for_lookup(slot, looked_up_until);
  return true;
}

void Catalog::discard(Slot slot) {
  occupancy_.reserved_bytes -= footprint_of(slot);
  drop_parent(slot);
  free(slot);
}

void Catalog::unlink(Slot slot, Exit exit) {
  const index::Writer::Change change(index_);
  leave_placeholder(slot);
  withdraw(slot, spaces_.is_valid(objects_[slot].space) ? exit : Exit::kInvalidated);
}

void Catalog::hide(Slot slot) {
  Object& object = objects_[slot];
  const index::Writer::Change change(index_);
  leave_placeholder(slot);
  index_.unlink(slot);
  if (on_departure_) on_departure_(slot);
  const bool on_disk = object.copy == DiskCopy::kWritten;
  for (Watcher* watcher : watchers_) {
    if (object.in_memory()) watcher->on_exit(slot, Tier::kMemory, Exit::kStale, !on_disk);
    if (on_disk) watcher->on_exit(slot, Tier::kDisk, Exit::kStale, true);
  }
  object.hidden = true;
  list_as_hidden(slot, true);
  lookup_leases_.erase(slot);
  rank(slot);
}

bool Catalog::reveal(Slot slot) {
  Object& object = objects_[slot];
  const Slot twin = index_.find_twin(slot);
  if (is_stored(twin) || !spaces_.is_valid(object.space)) return false;
  const index::Writer::Change change(index_);
  link_in_place_of(slot, twin);
  object.hidden = false;
  list_as_hidden(slot, false);
  for (Watcher* watcher : watchers_) {
    if (object.copy == DiskCopy::kWritten)
      watcher->on_enter(slot, Tier::kDisk, Entrance::kRestored);
    if (object.in_memory()) watcher->on_enter(slot, Tier::kMemory, Entrance::kRestored);
  }
  return true;
}

void Catalog::list_as_hidden(Slot slot, bool hidden) {
  spaces_.count_as_hidden(objects_[slot].space, hidden);
  if (hidden) {
    hidden_.insert(slot);
  } else {
    hidden_.erase(slot);
  }
}

void Catalog::link_in_place_of(Slot slot, Slot twin) {
  const Object& object = objects_[slot];
  if (twin != kNoSlot) {
    if (is_stored(twin)) observer_.on_replaced(twin, slot);
    move_anchor(twin, slot);
    withdraw(twin, Exit::kReplaced);
  }
  // Blocks in a cycle would keep each other for ever.
  if (descends_from(object.parent, object.anchor)) drop_parent(slot);
  if (object.parent != kNoAnchor) anchors_[object.parent].had_stored_child = true;
  index_.link(slot);
}

// Takes the object's anchor away. If it has children, a placeholder gets it.
void Catalog::leave_placeholder(Slot slot) {
  const Object& object = objects_[slot];
  if (object.anchor == kNoAnchor) return;
  const std::string key = index_.table().key_of(slot);
  const bool awaited = anchors_[object.anchor].children > 0 && spaces_.is_valid(object.space) &&
                       index_.has_room(1, index::cells_for(key.size()));
  move_anchor(slot, awaited ? create_placeholder(object.space, key) : kNoSlot);
}

std::uint64_t Catalog::invalidate(std::string_view space) {
  const SpaceId id = spaces_.find(space);
  if (id == kNoSpace) return 0;
  for (Watcher* watcher : watchers_) watcher->on_invalidate(space);
  return spaces_.invalidate(id);
}

void Catalog::collect_retired() {
  std::erase_if(retired_, [&](Slot slot) {
    if (is_held(slot)) return false;
    occupancy_.retired_bytes -= footprint_of(slot);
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
  if (object.pin == Pin::kHard) --occupancy_.hard_pinned_objects;
  if (pin.pin == Pin::kHard) ++occupancy_.hard_pinned_objects;
  object.pin = pin.pin;
  if (pin.pin == Pin::kSoft) {
    soft_pins_.set_priority(slot, priority_of(pin.soft_until));
    soft_pins_.insert(slot);
  } else {
    soft_pins_.erase(slot);
  }
  rank(slot);
}

bool Catalog::expire_soft_pin(Time now) {
  if (first_end(soft_pins_) > now) return false;
  set_pin(soft_pins_.top(), {});
  return true;
}

Time Catalog::next_expiry() const {
  return std::min(first_end(soft_pins_), first_end(lookup_leases_));
}

void Catalog::lease_for_lookup(Slot slot, Time until) {
  if (until <= lookup_lease_end(slot)) return;
  lookup_leases_.set_priority(slot, priority_of(until));
  lookup_leases_.insert(slot);
  rank(slot);
}

Time Catalog::lookup_lease_end(Slot slot) const {
  return lookup_leases_.contains(slot) ? Time(Clock::duration(lookup_leases_.priority(slot)))
                                       : Time();
}

bool Catalog::expire_lookup_lease(Time now) {
  if (first_end(lookup_leases_) > now) return false;
  const Slot slot = lookup_leases_.top();
  lookup_leases_.erase(slot);
  rank(slot);
  return true;
}

AnchorId Catalog::add_child(Slot parent) {
  const AnchorId id = anchor_of(parent);
  ++anchors_[id].children;
  settle_anchor(id);
  return id;
}

void Catalog::remove_child(AnchorId id) {
  --anchors_[id].children;
  settle_anchor(id);
}

AnchorId Catalog::add_lease(Slot slot) {
  const AnchorId id = anchor_of(slot);
  ++anchors_[id].leases;
  settle_anchor(id);
  return id;
}

void Catalog::remove_lease(AnchorId id) {
  --anchors_[id].leases;
  settle_anchor(id);
}

bool Catalog::is_leased(Slot slot) const {
  return objects_[slot].anchor != kNoAnchor && anchors_[objects_[slot].anchor].leases > 0;
}

void Catalog::rank(Slot slot) {
  const Object& object = objects_[slot];
  const Rank spare_copy = is_evicted_last(slot) ? Rank::kLast : Rank::kNormal;
  const bool firm = object.pin == Pin::kHard || is_leased(slot) || lookup_leases_.contains(slot) ||
                    (object.pin == Pin::kSoft && !eviction_rules_.evict_soft_pins);
  const Rank last_copy = firm || object.anchor != kNoAnchor ? Rank::kKept : spare_copy;
  set_kept(slot, firm && object.copy == DiskCopy::kNone);
  if (quotas_.covers(slot)) {
    quotas_.set_rank(slot, last_copy);
    quotas_.set_firm(slot, footprint(size_of(slot)), firm);
  }
  if (object.copy == DiskCopy::kWritten) {
    disk_policy_->set_rank(slot, eviction_rules_.evict_from_disk ? last_copy : Rank::kKept);
    if (object.in_memory()) memory_policy_->set_rank(slot, spare_copy);
  } else {
    memory_policy_->set_rank(slot, object.copy == DiskCopy::kNone ? last_copy : Rank::kKept);
  }
}

void Catalog::touch(Slot slot) {
  if (objects_[slot].in_memory()) memory_policy_->touch(slot);
  if (objects_[slot].copy == DiskCopy::kWritten) disk_policy_->touch(slot);
  if (quotas_.covers(slot)) quotas_.touch(slot);
  for (Watcher* watcher : watchers_) watcher->on_use(slot);
}

Slot Catalog::create(const Object& object, std::string_view key, std::uint64_t size) {
  const std::uint64_t offset =
      object.extent != memory::kNoExtent ? allocator_[object.extent].offset : index::kOnDisk;
  const Slot slot = index_.prepare(spaces_.domain(object.space, object.kind), key, offset, size);
  objects_.extend_to(slot) = object;
  spaces_.retain(object.space);
  return slot;
}

Slot Catalog::create_placeholder(SpaceId space, std::string_view key) {
  const Slot slot =
      create({.state = State::kPlaceholder, .kind = KeyKind::kBlock, .space = space}, key, 0);
  index_.link(slot);
  return slot;
}

void Catalog::free(Slot slot) {
  observer_.on_copy_unused(slot);
  quotas_.release(slot, footprint(size_of(slot)));
  const Object object = std::exchange(objects_[slot], {});
  if (object.extent != memory::kNoExtent) allocator_.release(object.extent);
  index_.recycle(slot);
  spaces_.release(object.space);
}

// Takes a stored object or a placeholder, which has no anchor any more, out of the index.
void Catalog::withdraw(Slot slot, Exit exit) {
  Object& object = objects_[slot];
  if (object.hidden) {
    list_as_hidden(slot, false);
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
  set_kept(slot, false);
  const bool on_disk = object.copy == DiskCopy::kWritten;
  if (object.in_memory()) leave(slot, Tier::kMemory, exit, !on_disk);
  if (on_disk) leave(slot, Tier::kDisk, exit, true);
  if (quotas_.covers(slot)) quotas_.forget(item_of(slot), exit == Exit::kQuota);
  spaces_.remove_member(object.space, slot);
  object.state = State::kRetired;
  drop_parent(slot);
  if (is_held(slot)) {
    if (object.in_memory()) occupancy_.retired_bytes += footprint_of(slot);
    retired_.push_back(slot);
  } else {
    free(slot);
  }
}

void Catalog::set_kept(Slot slot, bool kept) {
  if (objects_[slot].counted_as_kept == kept) return;
  objects_[slot].counted_as_kept = kept;
  if (kept) {
    occupancy_.kept_bytes += footprint_of(slot);
  } else {
    occupancy_.kept_bytes -= footprint_of(slot);
  }
}

void Catalog::drop_parent(Slot slot) {
  const AnchorId parent = std::exchange(objects_[slot].parent, kNoAnchor);
  if (parent != kNoAnchor) remove_child(parent);
}

// The chain is walked only for a block that arrives after one of its children.
bool Catalog::descends_from(AnchorId descendant, AnchorId ancestor) const {
  if (ancestor == kNoAnchor || !anchors_[ancestor].had_stored_child) {
    return descendant != kNoAnchor && descendant == ancestor;
  }
  while (descendant != kNoAnchor && descendant != ancestor) {
    const Slot slot = anchors_[descendant].slot;
    descendant = slot != kNoSlot ? objects_[slot].parent : kNoAnchor;
  }
  return descendant == ancestor;
}

AnchorId Catalog::anchor_of(Slot slot) {
  if (objects_[slot].anchor == kNoAnchor) objects_[slot].anchor = anchors_.add({.slot = slot});
  return objects_[slot].anchor;
}

void Catalog::move_anchor(Slot from, Slot to) {
  const AnchorId id = std::exchange(objects_[from].anchor, kNoAnchor);
  if (id == kNoAnchor) return;
  anchors_[id].slot = to;
  if (to != kNoSlot) objects_[to].anchor = id;
}

void Catalog::settle_anchor(AnchorId id) {
  const Anchor anchor = anchors_[id];
  const bool unused = anchor.children == 0 && anchor.leases == 0;
  if (anchor.slot != kNoSlot) {
    if (objects_[anchor.slot].state == State::kPlaceholder && anchor.children == 0) {
      move_anchor(anchor.slot, kNoSlot);
      withdraw(anchor.slot, Exit::kRemoved);
    } else if (unused) {
      move_anchor(anchor.slot, kNoSlot);
    }
    if (is_stored(anchor.slot)) rank(anchor.slot);
  }
  if (unused) anchors_.erase(id);
}

}  // namespace tiffin::store

// The transitions of an object between memory and disk.
#include "storage/store/catalog.h"

namespace tiffin::store {

using memory::kNoExtent;

namespace {

index::Fate fate_after(Exit exit) {
  if (is_eviction(exit)) return index::Fate::kEvicted;
  if (exit == Exit::kRemoved) return index::Fate::kRemoved;
  return exit == Exit::kDamaged || exit == Exit::kStale ? index::Fate::kLost : index::Fate::kAbsent;
}

}  // namespace

Slot Catalog::restore(const Scope& scope, std::string_view key, std::string_view parent,
                      std::uint64_t size, const PinRequest& pin, bool hidden) {
  const Slot slot = reserve(scope, key, parent, size, kNoExtent);
  objects_[slot].copy = DiskCopy::kWritten;
  objects_[slot].hidden = hidden;
  publish(slot, true, pin);
  return slot;
}

void Catalog::set_copy(Slot slot, DiskCopy copy) {
  objects_[slot].copy = copy;
  if (!is_stored(slot)) return;
  if (copy == DiskCopy::kWritten) enter(slot, Tier::kDisk, Entrance::kWritten);
  rank(slot);
}

bool Catalog::drop_memory_copy(Slot slot, Exit exit) {
  const index::Writer::Change change(index_);
  index_.lock(slot);
  if (is_held(slot)) return false;
  index_.table().entry(slot).offset.set(index::kOnDisk);
  leave(slot, Tier::kMemory, exit, false);
  allocator_.release(std::exchange(objects_[slot].extent, kNoExtent));
  return true;
}

void Catalog::drop_disk_copy(Slot slot, Exit exit) {
  observer_.on_copy_unwanted(slot);
  observer_.on_copy_unused(slot);
  leave(slot, Tier::kDisk, exit, false);
  set_copy(slot, DiskCopy::kNone);
}

void Catalog::revoke_disk_copy(Slot slot) {
  if (objects_[slot].copy == DiskCopy::kWritten) leave(slot, Tier::kDisk, Exit::kDamaged, false);
  set_copy(slot, DiskCopy::kNone);
}

void Catalog::begin_load(Slot slot, memory::ExtentId extent) {
  objects_[slot].extent = extent;
  objects_[slot].loading = true;
  allocator_.set_owner(extent, slot);
  occupancy_.reserved_bytes += footprint_of(slot);
}

void Catalog::end_load(Slot slot, LoadOutcome outcome) {
  Object& object = objects_[slot];
  occupancy_.reserved_bytes -= footprint_of(slot);
  if (outcome != LoadOutcome::kLoaded) {
    // While it is still loading it counts as held, so the slot outlives this.
    if (outcome == LoadOutcome::kDamaged && is_stored(slot)) unlink(slot, Exit::kDamaged);
    if (outcome == LoadOutcome::kDamaged) object.copy = DiskCopy::kNone;
    allocator_.release(std::exchange(object.extent, kNoExtent));
    object.loading = false;
    return;
  }
  object.loading = false;
  index_.table().entry(slot).offset.set(allocator_[object.extent].offset);
  if (is_stored(slot)) {
    enter(slot, Tier::kMemory, Entrance::kLoaded);
    rank(slot);
  } else {
    occupancy_.retired_bytes += footprint_of(slot);
  }
}

void Catalog::enter(Slot slot, Tier tier, Entrance entrance) {
  policy_of(tier).admit(item_of(slot));
  spaces_.bytes_in(objects_[slot].space, tier) += size_of(slot);
  if (objects_[slot].hidden) return;
  for (Watcher* watcher : watchers_) watcher->on_enter(slot, tier, entrance);
}

void Catalog::leave(Slot slot, Tier tier, Exit exit, bool gone) {
  const Exit full = tier == Tier::kMemory ? Exit::kMemoryFull : Exit::kDiskFull;
  policy_of(tier).forget(item_of(slot),
                         exit == full || exit == Exit::kIndexFull || exit == Exit::kMoved);
  spaces_.bytes_in(objects_[slot].space, tier) -= size_of(slot);
  if (objects_[slot].hidden) return;
  if (gone && exit != Exit::kReplaced && exit != Exit::kInvalidated)
    index_.table().note_departure(index_.table().entry(slot).hash.get(), fate_after(exit));
  for (Watcher* watcher : watchers_) watcher->on_exit(slot, tier, exit, gone);
}

}  // namespace tiffin::store

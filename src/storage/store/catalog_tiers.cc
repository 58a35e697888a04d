// Implements the Catalog's transitions of an object between memory and disk.
#include "storage/store/catalog.h"

namespace tiffin::store {

using memory::kNoExtent;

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
  if (!objects_.is_stored(slot)) return;
  if (copy == DiskCopy::kWritten) tiers_.insert(slot, Tier::kDisk, InsertReason::kWritten);
  tiers_.update_evictability(slot);
}

bool Catalog::drop_memory_copy(Slot slot, RemovalReason reason) {
  const shm::Writer::Transaction change(index_);
  index_.lock(slot);
  if (is_referenced(slot)) return false;
  index_.table().entry(slot).offset.set(shm::kOnDisk);
  tiers_.remove(slot, Tier::kMemory, reason, false);
  allocator_.release(std::exchange(objects_[slot].extent, kNoExtent));
  return true;
}

void Catalog::drop_disk_copy(Slot slot, RemovalReason reason) {
  observer_.on_disk_copy_removed(slot);
  observer_.on_disk_copy_released(slot);
  tiers_.remove(slot, Tier::kDisk, reason, false);
  set_copy(slot, DiskCopy::kNone);
}

void Catalog::revoke_disk_copy(Slot slot) {
  if (objects_[slot].copy == DiskCopy::kWritten)
    tiers_.remove(slot, Tier::kDisk, RemovalReason::kCorrupt, false);
  set_copy(slot, DiskCopy::kNone);
}

void Catalog::begin_load(Slot slot, memory::ExtentId extent) {
  objects_[slot].extent = extent;
  objects_[slot].loading = true;
  allocator_.set_owner(extent, slot);
  objects_.occupancy().reserved_bytes += objects_.footprint_of(slot);
}

void Catalog::end_load(Slot slot, LoadOutcome outcome) {
  Object& object = objects_[slot];
  objects_.occupancy().reserved_bytes -= objects_.footprint_of(slot);
  if (outcome != LoadOutcome::kLoaded) {
    // A loading object counts as referenced, so unlink() does not free the slot.
    if (outcome == LoadOutcome::kCorrupt && objects_.is_stored(slot))
      unlink(slot, RemovalReason::kCorrupt);
    if (outcome == LoadOutcome::kCorrupt) object.copy = DiskCopy::kNone;
    allocator_.release(std::exchange(object.extent, kNoExtent));
    object.loading = false;
    return;
  }
  object.loading = false;
  index_.table().entry(slot).offset.set(allocator_[object.extent].offset);
  if (objects_.is_stored(slot)) {
    tiers_.insert(slot, Tier::kMemory, InsertReason::kLoaded);
    tiers_.update_evictability(slot);
  } else {
    objects_.occupancy().retired_bytes += objects_.footprint_of(slot);
  }
}

}  // namespace tiffin::store

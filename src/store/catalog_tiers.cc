// The transitions of an object between memory and disk.
#include "store/catalog.h"

namespace tiffin::store {

using memory::kNoExtent;

Slot Catalog::restore(const Scope& scope, std::string_view key, std::string_view parent,
                      std::uint64_t size, const PinRequest& pin) {
  const Slot slot = reserve(scope, key, parent, size, kNoExtent);
  objects_[slot].copy = DiskCopy::kWritten;
  publish(slot, true, pin);
  return slot;
}

void Catalog::set_copy(Slot slot, DiskCopy copy) {
  objects_[slot].copy = copy;
  if (!is_stored(slot)) return;
  if (copy == DiskCopy::kWritten) disk_policy_->admit(slot);
  rank(slot);
}

bool Catalog::drop_memory_copy(Slot slot) {
  const index::Writer::Change change(index_);
  index_.lock(slot);
  if (is_held(slot)) return false;
  index_.table().entry(slot).offset.set(index::kOnDisk);
  memory_policy_->forget(slot);
  allocator_.release(std::exchange(objects_[slot].extent, kNoExtent));
  return true;
}

void Catalog::drop_disk_copy(Slot slot) {
  observer_.on_copy_unwanted(slot);
  observer_.on_copy_unused(slot);
  disk_policy_->forget(slot);
  set_copy(slot, DiskCopy::kNone);
}

void Catalog::begin_load(Slot slot, memory::ExtentId extent) {
  objects_[slot].extent = extent;
  objects_[slot].loading = true;
  allocator_.set_owner(extent, slot);
  occupancy_.reserved_bytes += footprint_of(slot);
}

void Catalog::end_load(Slot slot, bool ok) {
  Object& object = objects_[slot];
  occupancy_.reserved_bytes -= footprint_of(slot);
  if (!ok) {
    // While it is still loading it counts as held, so the slot outlives this.
    if (is_stored(slot)) unlink(slot);
    allocator_.release(std::exchange(object.extent, kNoExtent));
    object.loading = false;
    object.copy = DiskCopy::kNone;
    return;
  }
  object.loading = false;
  index_.table().entry(slot).offset.set(allocator_[object.extent].offset);
  if (is_stored(slot)) {
    memory_policy_->admit(slot);
    rank(slot);
  } else {
    occupancy_.retired_bytes += footprint_of(slot);
  }
}

}  // namespace tiffin::store

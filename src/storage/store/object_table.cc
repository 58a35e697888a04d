#include "storage/store/object_table.h"

namespace tiffin::store {

Slot ObjectTable::find(const Scope& scope, std::string_view key) const {
  const SpaceId space = spaces_.find(scope.space);
  if (space == kNoSpace) return kNoSlot;
  const Slot slot = index_.find(spaces_.domain(space, scope.kind), key);
  return is_stored(slot) ? slot : kNoSlot;
}

// The entry's hash has only 32 bits, so the start of the key is mixed in.
std::uint64_t ObjectTable::fingerprint_of(Slot slot) const {
  const index::Entry& entry = index_.table().entry(slot);
  std::uint64_t mixed = entry.hash.get();
  for (const auto& word : entry.key) {
    mixed = (mixed * 0x9e3779b97f4a7c15U + word.get()) * 0xbf58476d1ce4e5b9U;
    mixed ^= mixed >> 32U;
  }
  return mixed;
}

index::Fate ObjectTable::why_absent(const Scope& scope, std::string_view key) const {
  const SpaceId space = spaces_.find(scope.space);
  if (space == kNoSpace) return index::Fate::kAbsent;
  return index_.table().why_absent(index_.table().hash(spaces_.domain(space, scope.kind), key));
}

Slot ObjectTable::create(const Object& object, std::string_view key, std::uint64_t size) {
  const std::uint64_t offset =
      object.extent != memory::kNoExtent ? allocator_[object.extent].offset : index::kOnDisk;
  const Slot slot = index_.prepare(spaces_.domain(object.space, object.kind), key, offset, size);
  objects_.extend_to(slot) = object;
  spaces_.retain(object.space);
  return slot;
}

void ObjectTable::list_as_hidden(Slot slot, bool hidden) {
  spaces_.count_as_hidden(objects_[slot].space, hidden);
  if (hidden) {
    hidden_.insert(slot);
  } else {
    hidden_.erase(slot);
  }
}

std::uint64_t ObjectTable::count_hard_pins(const std::function<bool(Slot)>& condition) const {
  if (occupancy_.hard_pinned_objects == 0) return 0;
  std::uint64_t count = 0;
  for (Slot slot = 0; slot <= highest_slot(); ++slot) {
    if (is_stored(slot) && objects_[slot].pin == Pin::kHard && !is_invalidated(slot) &&
        condition(slot))
      ++count;
  }
  return count;
}

}  // namespace tiffin::store

#include "storage/store/object_table.h"

#include "util/random.h"

namespace tiffin::store {

Slot ObjectTable::find(const Scope& scope, std::string_view key) const {
  const NamespaceId ns = find_namespace(scope.namespace_name);
  if (ns == kNoNamespace) return kNoSlot;
  const Slot slot = index_.find(namespaces_.domain(ns, scope.kind), key);
  return is_stored(slot) ? slot : kNoSlot;
}

NamespaceId ObjectTable::find_namespace(std::string_view name) const {
  FoundNamespace& last = last_namespace_;
  if (last.id != kNoNamespace && last.name == name && namespaces_.is_valid(last.id) &&
      namespaces_.domain(last.id, KeyKind::kNamed) == last.domain)
    return last.id;
  last.id = namespaces_.find(name);
  if (last.id == kNoNamespace) return kNoNamespace;
  last.name = name;
  last.domain = namespaces_.domain(last.id, KeyKind::kNamed);
  return last.id;
}

std::uint32_t ObjectTable::prefetch(const Scope& scope,
                                    std::span<const std::string_view> keys) const {
  const NamespaceId ns = find_namespace(scope.namespace_name);
  return ns != kNoNamespace ? index_.prefetch(namespaces_.domain(ns, scope.kind), keys) : 0;
}

// The entry's hash has only 32 bits, so the start of the key is mixed in.
std::uint64_t ObjectTable::fingerprint_of(Slot slot) const {
  const shm::Entry& entry = index_.table().entry(slot);
  std::uint64_t mixed = entry.hash.get();
  for (const auto& word : entry.key) {
    mixed = (mixed * 0x9e3779b97f4a7c15U + word.get()) * 0xbf58476d1ce4e5b9U;
    mixed ^= mixed >> 32U;
  }
  return mixed;
}

std::uint64_t ObjectTable::value_id_of(Slot slot) const {
  const auto [entry, is_new] = value_ids_.try_emplace(slot);
  if (is_new) entry->second = random_uint64();
  return entry->second;
}

shm::LookupResult ObjectTable::miss_reason(const Scope& scope, std::string_view key) const {
  const NamespaceId ns = find_namespace(scope.namespace_name);
  if (ns == kNoNamespace) return shm::LookupResult::kAbsent;
  return index_.table().miss_reason(index_.table().hash(namespaces_.domain(ns, scope.kind), key));
}

Slot ObjectTable::create(const Object& object, std::string_view key, std::uint64_t size) {
  const std::uint64_t offset =
      object.extent != memory::kNoExtent ? allocator_[object.extent].offset : shm::kOnDisk;
  const Slot slot =
      index_.prepare(namespaces_.domain(object.namespace_id, object.kind), key, offset, size);
  objects_.extend_to(slot) = object;
  put_times_.extend_to(slot);
  namespaces_.retain(object.namespace_id);
  return slot;
}

void ObjectTable::erase(Slot slot) {
  objects_.erase(slot);
  put_times_.erase(slot);
  if (!value_ids_.empty()) value_ids_.erase(slot);
}

void ObjectTable::track_hidden(Slot slot, bool hidden) {
  namespaces_.count_as_hidden(objects_[slot].namespace_id, hidden);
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

// The store's objects by slot, and the queries about them. Code outside the store gets only a const
// reference, from Store::objects(); the Catalog makes every change.
#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

#include "storage/store/key_states.h"
#include "storage/store/value_move.h"

namespace tiffin::store {

class ObjectTable {
 public:
  ObjectTable(shm::Writer& index, const memory::Allocator& allocator, std::byte* arena,
              std::function<void(NamespaceId)> on_namespace_end)
      : index_(index),
        allocator_(allocator),
        arena_(arena),
        namespaces_(index, std::move(on_namespace_end)) {}
  ObjectTable(const ObjectTable&) = delete;
  ObjectTable& operator=(const ObjectTable&) = delete;

  // Returns the stored object, or kNoSlot.
  Slot find(const Scope& scope, std::string_view key) const;
  // Speeds up find() for at most shm::Writer::kMaxPrefetched keys. Returns a bit for each, which is
  // 0 only if the key has no object.
  std::uint32_t prefetch(const Scope& scope, std::span<const std::string_view> keys) const;
  // Like Namespaces::find(), and faster for the keys of a batch, which all have one namespace.
  NamespaceId find_namespace(std::string_view name) const;
  Slot highest_slot() const { return index_.highest_slot(); }

  // These four accept any number as `slot`. Live means stored, and neither hidden nor invalidated.
  bool is_stored(Slot slot) const {
    return objects_.covers(slot) && objects_[slot].state == State::kStored;
  }
  bool is_live(Slot slot) const {
    return is_stored(slot) && !objects_[slot].hidden && !is_invalidated(slot);
  }
  bool is_reserved(Slot slot) const {
    return objects_.covers(slot) && objects_[slot].state == State::kReserved;
  }
  bool has_value(Slot slot) const {
    return is_stored(slot) || (objects_.covers(slot) && objects_[slot].state == State::kRetired);
  }

  const Object& operator[](Slot slot) const { return objects_[slot]; }
  bool is_invalidated(Slot slot) const {
    return !namespaces_.is_valid(objects_[slot].namespace_id);
  }
  // The object must not be invalidated.
  std::string namespace_of(Slot slot) const {
    return namespaces_.name_of(objects_[slot].namespace_id);
  }
  std::string key_of(Slot slot) const { return index_.table().key_of(slot); }
  std::size_t key_size_of(Slot slot) const { return index_.table().entry(slot).key_size(); }
  // A hash of the key, which is stable for as long as the namespace exists.
  std::uint64_t fingerprint_of(Slot slot) const;
  // A number that no other value has, even under the same key or after a restart. It takes memory
  // until the object is erased, so it is for large values.
  std::uint64_t value_id_of(Slot slot) const;
  std::uint64_t size_of(Slot slot) const { return index_.table().entry(slot).size(); }
  // 0 for a value that has yet to be committed, unless it is a copy.
  PutTime put_time_of(Slot slot) const { return put_times_[slot]; }
  // The bytes that the object takes in the arena.
  std::uint64_t footprint_of(Slot slot) const {
    return objects_[slot].extent != memory::kNoExtent ? footprint(size_of(slot)) : 0;
  }
  // The node's own readers cannot wait for a slide, so this completes one.
  std::span<std::byte> bytes_of(Slot slot) const {
    if (slot == move_.slot && move_.is_slide) move_.advance(move_.left);
    return {arena_ + allocator_[objects_[slot].extent].offset, size_of(slot)};
  }
  // Returns an object, a placeholder or kNoSlot.
  Slot parent_of(Slot slot) const { return key_states_.parent_of(slot); }
  std::string parent_key_of(Slot slot) const {
    return parent_of(slot) != kNoSlot ? key_of(parent_of(slot)) : std::string();
  }
  bool is_leased(Slot slot) const { return key_states_.is_leased(slot); }

  // These classify a lookup for the hit and miss counters.
  shm::LookupResult hit_tier_of(Slot slot) const {
    return objects_[slot].in_memory() ? shm::LookupResult::kMemory : shm::LookupResult::kDisk;
  }
  shm::LookupResult miss_reason(const Scope& scope, std::string_view key) const;
  shm::LookupResult lookup_result_of(const Scope& scope, std::string_view key) const {
    const Slot slot = find(scope, key);
    return slot != kNoSlot ? hit_tier_of(slot) : miss_reason(scope, key);
  }

  // Includes the objects of an invalidated namespace until they are freed.
  const std::set<Slot>& hidden() const { return hidden_; }
  // Counts the hard pins, hidden ones included, that are not invalidated and satisfy `condition`.
  // It visits every slot, so it is only for a node that is stopping.
  std::uint64_t count_hard_pins(const std::function<bool(Slot)>& condition) const;
  // The object that compaction is moving, or kNoSlot.
  Slot moving() const { return move_.slot; }
  const Namespaces& namespaces() const { return namespaces_; }
  const KeyStates& key_states() const { return key_states_; }
  const Occupancy& occupancy() const { return occupancy_; }

  // Allocates an index entry for the object, but does not link it.
  Slot create(const Object& object, std::string_view key, std::uint64_t size);
  void erase(Slot slot);
  void set_put_time(Slot slot, PutTime time) { put_times_[slot] = time; }
  ValueMove& move() { return move_; }
  void track_hidden(Slot slot, bool hidden);
  Object& operator[](Slot slot) { return objects_[slot]; }
  Namespaces& namespaces() { return namespaces_; }
  KeyStates& key_states() { return key_states_; }
  Occupancy& occupancy() { return occupancy_; }

 private:
  struct FoundNamespace {
    std::string name;
    NamespaceId id = kNoNamespace;
    shm::Domain domain{};  // Tells whether the id has since been reused.
  };

  shm::Writer& index_;
  const memory::Allocator& allocator_;
  std::byte* arena_;
  Namespaces namespaces_;
  ChunkedArray<Object> objects_;
  ChunkedArray<PutTime> put_times_;
  KeyStates key_states_{objects_};
  std::set<Slot> hidden_;
  Occupancy occupancy_;
  mutable ValueMove move_;
  mutable FoundNamespace last_namespace_;
  mutable std::unordered_map<Slot, std::uint64_t> value_ids_;
};

}  // namespace tiffin::store

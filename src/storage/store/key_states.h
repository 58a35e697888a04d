// The state that belongs to a key rather than to one of its values: its child blocks and leases. A
// KeyState is created on demand and moves to the key's new value on an overwrite.
#pragma once

#include <utility>

#include "storage/store/object.h"
#include "util/chunked_array.h"

namespace tiffin::store {

struct KeyState {
  Slot slot = kNoSlot;  // The key's stored object or placeholder, or kNoSlot if it has neither.
  std::uint32_t children = 0;
  std::uint32_t leases : 31 = 0;
  bool had_stored_child : 1 = false;
};

class KeyStates {
 public:
  explicit KeyStates(ChunkedArray<Object>& objects) : objects_(objects) {}

  KeyState& operator[](KeyStateId id) { return key_states_[id]; }

  Slot parent_of(Slot slot) const {
    return objects_[slot].parent != kNoKeyState ? key_states_[objects_[slot].parent].slot : kNoSlot;
  }
  std::uint32_t children_of(Slot slot) const {
    return objects_[slot].key_state != kNoKeyState ? key_states_[objects_[slot].key_state].children
                                                   : 0;
  }
  bool had_stored_child(Slot slot) const {
    return objects_[slot].key_state != kNoKeyState &&
           key_states_[objects_[slot].key_state].had_stored_child;
  }
  bool is_leased(Slot slot) const {
    return objects_[slot].key_state != kNoKeyState &&
           key_states_[objects_[slot].key_state].leases > 0;
  }

  // Walks the chain only if `ancestor` has had a stored child, so in-order puts take constant time.
  bool descends_from(KeyStateId descendant, KeyStateId ancestor) const {
    if (ancestor == kNoKeyState || !key_states_[ancestor].had_stored_child) {
      return descendant != kNoKeyState && descendant == ancestor;
    }
    while (descendant != kNoKeyState && descendant != ancestor) {
      const Slot slot = key_states_[descendant].slot;
      descendant = slot != kNoSlot ? objects_[slot].parent : kNoKeyState;
    }
    return descendant == ancestor;
  }

  KeyStateId find_or_create(Slot slot) {
    if (objects_[slot].key_state == kNoKeyState)
      objects_[slot].key_state = key_states_.add({.slot = slot});
    return objects_[slot].key_state;
  }
  // If `to` is kNoSlot, the KeyState is left without a slot.
  void move(Slot from, Slot to) {
    const KeyStateId id = std::exchange(objects_[from].key_state, kNoKeyState);
    if (id == kNoKeyState) return;
    key_states_[id].slot = to;
    if (to != kNoSlot) objects_[to].key_state = id;
  }
  void erase(KeyStateId id) { key_states_.erase(id); }

 private:
  ChunkedArray<Object>& objects_;
  Slab<KeyState> key_states_;
};

}  // namespace tiffin::store

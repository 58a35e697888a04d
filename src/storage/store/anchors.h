// The state that belongs to a key rather than to one of its values: its child blocks and leases. A
// KeyState is created on demand and moves to the key's new value on an overwrite.
#pragma once

#include <utility>

#include "storage/store/object.h"
#include "util/chunked_array.h"

namespace tiffin::store {

struct Anchor {
  Slot slot = kNoSlot;  // The key's stored object or placeholder, or kNoSlot if it has neither.
  std::uint32_t children = 0;
  std::uint32_t leases : 31 = 0;
  bool had_stored_child : 1 = false;
};

class Anchors {
 public:
  explicit Anchors(ChunkedArray<Object>& objects) : objects_(objects) {}

  Anchor& operator[](AnchorId id) { return anchors_[id]; }

  Slot parent_of(Slot slot) const {
    return objects_[slot].parent != kNoAnchor ? anchors_[objects_[slot].parent].slot : kNoSlot;
  }
  std::uint32_t children_of(Slot slot) const {
    return objects_[slot].anchor != kNoAnchor ? anchors_[objects_[slot].anchor].children : 0;
  }
  bool is_leased(Slot slot) const {
    return objects_[slot].anchor != kNoAnchor && anchors_[objects_[slot].anchor].leases > 0;
  }

  // Walks the chain only if `ancestor` has had a stored child, so in-order puts take constant time.
  bool descends_from(AnchorId descendant, AnchorId ancestor) const {
    if (ancestor == kNoAnchor || !anchors_[ancestor].had_stored_child) {
      return descendant != kNoAnchor && descendant == ancestor;
    }
    while (descendant != kNoAnchor && descendant != ancestor) {
      const Slot slot = anchors_[descendant].slot;
      descendant = slot != kNoSlot ? objects_[slot].parent : kNoAnchor;
    }
    return descendant == ancestor;
  }

  AnchorId find_or_create(Slot slot) {
    if (objects_[slot].anchor == kNoAnchor) objects_[slot].anchor = anchors_.add({.slot = slot});
    return objects_[slot].anchor;
  }
  // If `to` is kNoSlot, the KeyState is left without a slot.
  void move(Slot from, Slot to) {
    const AnchorId id = std::exchange(objects_[from].anchor, kNoAnchor);
    if (id == kNoAnchor) return;
    anchors_[id].slot = to;
    if (to != kNoSlot) objects_[to].anchor = id;
  }
  void erase(AnchorId id) { anchors_.erase(id); }

 private:
  ChunkedArray<Object>& objects_;
  Slab<Anchor> anchors_;
};

}  // namespace tiffin::store

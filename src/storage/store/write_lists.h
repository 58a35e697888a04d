// The first-in, first-out lists in which objects wait to be written. An object is in at most one,
// and every operation takes constant time.
#pragma once

#include <array>

#include "storage/store/object_table.h"

namespace tiffin::store {

enum class WriteList : std::uint8_t { kNone, kQueuedNamed, kQueuedBlocks, kDeferred, kRejected };

class WriteLists {
 public:
  explicit WriteLists(const ObjectTable& objects) : objects_(objects) {}

  WriteList list_of(Slot slot) const {
    return links_.covers(slot) ? links_[slot].list : WriteList::kNone;
  }
  Slot front(WriteList list) const { return heads_[index_of(list)].first; }
  std::uint64_t bytes(WriteList list) const { return heads_[index_of(list)].bytes; }

  // Marks the objects that are in the list now. An object loses its mark when it leaves the list.
  void mark_all(WriteList list) { head_of(list).last_marked = head_of(list).last; }
  bool has_marked(WriteList list) const { return heads_[index_of(list)].last_marked != kNoSlot; }

  // Each list has a cursor, which stays valid as the list changes. step() returns kNoSlot at the
  // end.
  void rewind(WriteList list) { head_of(list).cursor = head_of(list).first; }
  Slot step(WriteList list) {
    Slot& cursor = head_of(list).cursor;
    return cursor != kNoSlot ? std::exchange(cursor, links_[cursor].next) : kNoSlot;
  }

  // Moves the object, if it is in a list already.
  void push_back(WriteList list, Slot slot) {
    erase(slot);
    Head& head = head_of(list);
    links_.extend_to(slot) = {head.last, kNoSlot, list};
    (head.last != kNoSlot ? links_[head.last].next : head.first) = slot;
    head.last = slot;
    head.bytes += objects_.size_of(slot);
  }

  void erase(Slot slot) {
    if (list_of(slot) == WriteList::kNone) return;
    const Links links = links_[slot];
    Head& head = head_of(links.list);
    (links.previous != kNoSlot ? links_[links.previous].next : head.first) = links.next;
    (links.next != kNoSlot ? links_[links.next].previous : head.last) = links.previous;
    if (head.last_marked == slot) head.last_marked = links.previous;
    if (head.cursor == slot) head.cursor = links.next;
    head.bytes -= objects_.size_of(slot);
    links_.erase(slot);
  }

 private:
  struct Links {
    Slot previous = kNoSlot;
    Slot next = kNoSlot;
    WriteList list = WriteList::kNone;
  };
  struct Head {
    Slot first = kNoSlot;
    Slot last = kNoSlot;
    Slot last_marked = kNoSlot;
    Slot cursor = kNoSlot;
    std::uint64_t bytes = 0;
  };

  static std::size_t index_of(WriteList list) { return static_cast<std::size_t>(list) - 1; }
  Head& head_of(WriteList list) { return heads_[index_of(list)]; }

  const ObjectTable& objects_;
  ChunkedArray<Links> links_;
  std::array<Head, 4> heads_{};
};

}  // namespace tiffin::store

#include "storage/store/spaces.h"

#include <algorithm>

namespace tiffin::store {

using index::kNoSlot;
using index::Slot;

// A namespace's index entry stores its generation in `offset`, for readers, and its id in `size`.
SpaceId Spaces::find(std::string_view name) const {
  const Slot entry = index_.find(index::Domain::kNamespaces, name);
  return entry == kNoSlot ? kNoSpace : static_cast<SpaceId>(index_.table().entry(entry).size());
}

SpaceId Spaces::find_or_create(std::string_view name) {
  if (const SpaceId known = find(name); known != kNoSpace) return known;
  const SpaceId id = spaces_.add({.generation = ++last_generation_});
  spaces_[id].entry = index_.prepare(index::Domain::kNamespaces, name, last_generation_, id);
  index_.link(spaces_[id].entry);
  ++visible_count_;
  return id;
}

void Spaces::release(SpaceId id) {
  if (--spaces_[id].slots > 0) return;
  if (is_valid(id)) unpublish(id);
  spaces_.erase(id);
}

void Spaces::add_member(SpaceId id, Slot slot) {
  Space& space = spaces_[id];
  links_.extend_to(slot) = {kNoSlot, space.first_member};
  if (space.first_member != kNoSlot) links_[space.first_member].previous = slot;
  space.first_member = slot;
  ++space.members;
  ++visible_objects_;
}

void Spaces::remove_member(SpaceId id, Slot slot) {
  Space& space = spaces_[id];
  const Links links = links_[slot];
  (links.previous != kNoSlot ? links_[links.previous].next : space.first_member) = links.next;
  if (links.next != kNoSlot) links_[links.next].previous = links.previous;
  --space.members;
  if (is_valid(id)) {
    --visible_objects_;
  } else if (space.members == 0) {
    // Members are reclaimed from the last namespace first, so the search is short.
    const auto found = std::find(invalid_with_members_.rbegin(), invalid_with_members_.rend(), id);
    invalid_with_members_.erase(std::prev(found.base()));
  }
}

void Spaces::count_as_hidden(SpaceId id, bool hidden) {
  Space& space = spaces_[id];
  space.hidden = hidden ? space.hidden + 1 : space.hidden - 1;
  if (!is_valid(id)) return;
  ++(hidden ? hidden_objects_ : visible_objects_);
  --(hidden ? visible_objects_ : hidden_objects_);
}

NamespaceInfo Spaces::usage_of(SpaceId id) const {
  const Space& space = spaces_[id];
  return {name_of(id), space.members - space.hidden, space.bytes[0], space.bytes[1]};
}

std::uint64_t Spaces::invalidate(SpaceId id) {
  Space& space = spaces_[id];
  unpublish(id);
  visible_objects_ -= space.members - space.hidden;
  hidden_objects_ -= space.hidden;
  if (space.members > 0) invalid_with_members_.push_back(id);
  return space.members;
}

Slot Spaces::any_invalid_member() const {
  return invalid_with_members_.empty() ? kNoSlot
                                       : spaces_[invalid_with_members_.back()].first_member;
}

void Spaces::unpublish(SpaceId id) {
  Space& space = spaces_[id];
  on_end_(id);
  index_.unlink(space.entry);
  index_.recycle(space.entry);
  space.entry = kNoSlot;
  --visible_count_;
}

}  // namespace tiffin::store

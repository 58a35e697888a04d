#include "storage/store/namespaces.h"

#include <algorithm>

namespace tiffin::store {

using shm::kNoSlot;
using shm::Slot;

// A namespace's index entry stores its generation in `offset`, for readers, and its id in `size`.
NamespaceId Namespaces::find(std::string_view name) const {
  const Slot entry = index_.find(shm::Domain::kNamespaces, name);
  return entry == kNoSlot ? kNoNamespace
                          : static_cast<NamespaceId>(index_.table().entry(entry).size());
}

NamespaceId Namespaces::find_or_create(std::string_view name) {
  if (const NamespaceId known = find(name); known != kNoNamespace) return known;
  const NamespaceId id = namespaces_.add({.generation = ++last_generation_});
  namespaces_[id].entry = index_.prepare(shm::Domain::kNamespaces, name, last_generation_, id);
  index_.link(namespaces_[id].entry);
  ++visible_count_;
  return id;
}

void Namespaces::release(NamespaceId id) {
  if (--namespaces_[id].slots > 0) return;
  if (is_valid(id)) unpublish(id);
  namespaces_.erase(id);
}

void Namespaces::add_member(NamespaceId id, Slot slot) {
  Namespace& ns = namespaces_[id];
  links_.extend_to(slot) = {kNoSlot, ns.first_member};
  if (ns.first_member != kNoSlot) links_[ns.first_member].previous = slot;
  ns.first_member = slot;
  ++ns.members;
  ++visible_objects_;
}

void Namespaces::remove_member(NamespaceId id, Slot slot) {
  Namespace& ns = namespaces_[id];
  const Links links = links_[slot];
  (links.previous != kNoSlot ? links_[links.previous].next : ns.first_member) = links.next;
  if (links.next != kNoSlot) links_[links.next].previous = links.previous;
  links_.erase(slot);
  --ns.members;
  if (is_valid(id)) {
    --visible_objects_;
  } else if (ns.members == 0) {
    // Members are reclaimed from the last namespace first, so the search is short.
    const auto found = std::find(invalid_with_members_.rbegin(), invalid_with_members_.rend(), id);
    invalid_with_members_.erase(std::prev(found.base()));
  }
}

void Namespaces::count_as_hidden(NamespaceId id, bool hidden) {
  Namespace& ns = namespaces_[id];
  ns.hidden = hidden ? ns.hidden + 1 : ns.hidden - 1;
  if (!is_valid(id)) return;
  ++(hidden ? hidden_objects_ : visible_objects_);
  --(hidden ? visible_objects_ : hidden_objects_);
}

NamespaceInfo Namespaces::usage_of(NamespaceId id) const {
  const Namespace& ns = namespaces_[id];
  return {name_of(id), ns.members - ns.hidden, ns.bytes[0], ns.bytes[1]};
}

std::uint64_t Namespaces::invalidate(NamespaceId id) {
  Namespace& ns = namespaces_[id];
  unpublish(id);
  visible_objects_ -= ns.members - ns.hidden;
  hidden_objects_ -= ns.hidden;
  if (ns.members > 0) invalid_with_members_.push_back(id);
  return ns.members;
}

Slot Namespaces::any_invalid_member() const {
  return invalid_with_members_.empty() ? kNoSlot
                                       : namespaces_[invalid_with_members_.back()].first_member;
}

void Namespaces::unpublish(NamespaceId id) {
  Namespace& ns = namespaces_[id];
  on_end_(id);
  index_.unlink(ns.entry);
  index_.recycle(ns.entry);
  ns.entry = kNoSlot;
  --visible_count_;
}

}  // namespace tiffin::store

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

template <class Visit>
void Namespaces::visit_within(std::string_view root, Visit visit) const {
  if (const auto own = families_.find(root); own != families_.end() && !visit(*own)) return;
  for (auto next = families_.lower_bound(std::string(root) + '/');
       next != families_.end() && is_within(next->first, root) && visit(*next);)
    ++next;
}

std::vector<NamespaceId> Namespaces::find_all(const NamespaceSet& set) const {
  std::set<NamespaceId> ids;
  if (set.kind == NamespaceSet::Kind::kSalt) {
    for (auto next = by_salt_.lower_bound({set.salt, kNoNamespace});
         next != by_salt_.end() && next->first == set.salt; ++next) {
      if (set.contains(name_of(next->second))) ids.insert(next->second);
    }
    return {ids.begin(), ids.end()};
  }
  // A salted namespace has no family under its own name.
  if (const NamespaceId id = find(set.name); id != kNoNamespace) ids.insert(id);
  visit_within(set.name, [&](const Families::value_type& family) {
    if (set.kind == NamespaceSet::Kind::kOne && family.first != set.name) return false;
    ids.insert(family.second.ids.begin(), family.second.ids.end());
    return true;
  });
  return {ids.begin(), ids.end()};
}

NamespaceId Namespaces::find_or_create(std::string_view name) {
  if (const NamespaceId known = find(name); known != kNoNamespace) return known;
  const NamespaceId id = namespaces_.add({.generation = ++last_generation_});
  namespaces_[id].entry = index_.prepare(shm::Domain::kNamespaces, name, last_generation_, id);
  index_.link(namespaces_[id].entry);
  ++visible_count_;
  namespaces_[id].family = &families_[std::string(without_salt(name))];
  namespaces_[id].family->ids.insert(id);
  if (const std::string_view salt = salt_of(name); !salt.empty()) by_salt_.emplace(salt, id);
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
  ++ns.family->objects;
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
    --ns.family->objects;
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
  ns.family->objects = hidden ? ns.family->objects - 1 : ns.family->objects + 1;
  ++(hidden ? hidden_objects_ : visible_objects_);
  --(hidden ? visible_objects_ : hidden_objects_);
}

void Namespaces::count_bytes(NamespaceId id, Tier tier, std::uint64_t bytes, bool adds) {
  Namespace& ns = namespaces_[id];
  const std::uint64_t change = adds ? bytes : -bytes;
  ns.bytes[static_cast<std::size_t>(tier)] += change;
  if (ns.family != nullptr) ns.family->bytes[static_cast<std::size_t>(tier)] += change;
}

NamespaceInfo Namespaces::usage_of(std::string_view name) const {
  const auto found = families_.find(name);
  if (found == families_.end()) return {std::string(name)};
  return {found->first, found->second.objects, found->second.bytes[0], found->second.bytes[1]};
}

std::vector<NamespaceInfo> Namespaces::usage_within(std::string_view root,
                                                    std::size_t limit) const {
  std::vector<NamespaceInfo> listed;
  const auto add = [&](const Families::value_type& family) {
    listed.push_back(usage_of(family.first));
    return listed.size() < limit;
  };
  if (root.empty()) {
    static_cast<void>(std::ranges::all_of(families_, add));
  } else {
    visit_within(root, add);
  }
  return listed;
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
  const std::string name = name_of(id);
  by_salt_.erase({std::string(salt_of(name)), id});
  Family& family = *std::exchange(ns.family, nullptr);
  family.objects -= ns.members - ns.hidden;
  for (std::size_t tier = 0; tier < ns.bytes.size(); ++tier) family.bytes[tier] -= ns.bytes[tier];
  family.ids.erase(id);
  if (family.ids.empty()) families_.erase(families_.find(without_salt(name)));
  index_.unlink(ns.entry);
  index_.recycle(ns.entry);
  ns.entry = kNoSlot;
  --visible_count_;
}

}  // namespace tiffin::store

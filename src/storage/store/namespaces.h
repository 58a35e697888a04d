// The table of namespaces. A namespace exists for as long as any slot belongs to it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string_view>
#include <vector>

#include "protocol/shm/writer.h"
#include "storage/store/watcher.h"
#include "tiffin/monitor.h"
#include "util/chunked_array.h"
#include "util/key.h"
#include "util/namespaces.h"

namespace tiffin::store {

using NamespaceId = std::uint32_t;
inline constexpr NamespaceId kNoNamespace = 0;

class Namespaces {
 public:
  // `on_end` is called when a namespace is invalidated or loses its last slot.
  Namespaces(shm::Writer& index, std::function<void(NamespaceId)> on_end)
      : index_(index), on_end_(std::move(on_end)) {}

  NamespaceId find(std::string_view name) const;
  std::vector<NamespaceId> find_all(const NamespaceSet& set) const;
  std::string name_of(NamespaceId id) const { return index_.table().key_of(namespaces_[id].entry); }
  // Creating a namespace uses one index entry. The caller must retain() it at once.
  NamespaceId find_or_create(std::string_view name);
  shm::Domain domain(NamespaceId id, KeyKind kind) const {
    return shm::domain_of(namespaces_[id].generation, kind);
  }

  // Loads into the CPU's cache what a lookup of the keys reads; see shm::Writer::prefetch().
  void prefetch(const Scope& scope, std::span<const std::string_view> keys) const {
    const NamespaceId id = find(scope.namespace_name);
    if (id != kNoNamespace) index_.prefetch(domain(id, scope.kind), keys);
  }

  // Every slot of a namespace retains it.
  void retain(NamespaceId id) { ++namespaces_[id].slots; }
  void release(NamespaceId id);

  // The members of a namespace are its stored objects.
  void add_member(NamespaceId id, shm::Slot slot);
  void remove_member(NamespaceId id, shm::Slot slot);
  // Call it when a member is hidden or revealed, and with false before removing a hidden member.
  void count_as_hidden(NamespaceId id, bool hidden);
  std::uint64_t hidden_objects() const { return hidden_objects_; }
  std::uint64_t visible_objects() const { return visible_objects_; }
  std::uint32_t visible_count() const { return visible_count_; }
  void count_bytes(NamespaceId id, Tier tier, std::uint64_t bytes, bool adds);
  // The usage of a namespace includes that of its salted namespaces.
  NamespaceInfo usage_of(std::string_view name) const;
  // Returns up to `limit` of the namespaces within `root`, or of all if it is empty.
  std::vector<NamespaceInfo> usage_within(std::string_view root, std::size_t limit) const;

  // Makes every key in it unreachable, in constant time. Returns how many objects it had.
  std::uint64_t invalidate(NamespaceId id);
  bool is_valid(NamespaceId id) const { return namespaces_[id].entry != shm::kNoSlot; }
  // Returns an object of an invalidated namespace, or kNoSlot.
  shm::Slot any_invalid_member() const;

 private:
  // A namespace that is not salted, with its salted ones. It exists as long as any of them is
  // valid.
  struct Family {
    std::set<NamespaceId> ids;
    std::uint64_t objects = 0;
    std::array<std::uint64_t, 2> bytes{};  // By tier.
  };
  using Families = std::map<std::string, Family, std::less<>>;
  struct Namespace {
    std::uint64_t generation = 0;
    shm::Slot entry = shm::kNoSlot;  // Its name's entry, until it is invalidated.
    shm::Slot first_member = shm::kNoSlot;
    std::uint32_t members = 0;
    std::uint32_t hidden = 0;  // How many of the members are hidden.
    std::uint32_t slots = 0;
    std::array<std::uint64_t, 2> bytes{};  // By tier.
    Family* family = nullptr;              // Until it is invalidated.
  };
  struct Links {
    shm::Slot previous;
    shm::Slot next;
  };

  void unpublish(NamespaceId id);
  // Calls `visit` for each family within `root`, until it returns false.
  template <class Visit>
  void visit_within(std::string_view root, Visit visit) const;

  shm::Writer& index_;
  std::function<void(NamespaceId)> on_end_;
  Slab<Namespace> namespaces_;
  Families families_;
  std::set<std::pair<std::string, NamespaceId>> by_salt_;
  ChunkedArray<Links> links_;
  std::vector<NamespaceId> invalid_with_members_;
  std::uint64_t last_generation_ = 0;
  std::uint64_t visible_objects_ = 0;
  std::uint64_t hidden_objects_ = 0;
  std::uint32_t visible_count_ = 0;
};

}  // namespace tiffin::store

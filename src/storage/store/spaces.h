// The table of namespaces. A namespace exists for as long as any slot belongs to it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "protocol/shm/writer.h"
#include "storage/store/changes.h"
#include "tiffin/monitor.h"
#include "util/chunked_array.h"

namespace tiffin::store {

using SpaceId = std::uint32_t;
inline constexpr SpaceId kNoSpace = 0;

class Spaces {
 public:
  // `on_end` is called when a namespace is invalidated or loses its last slot.
  Spaces(index::Writer& index, std::function<void(SpaceId)> on_end)
      : index_(index), on_end_(std::move(on_end)) {}

  SpaceId find(std::string_view name) const;
  std::string name_of(SpaceId id) const { return index_.table().key_of(spaces_[id].entry); }
  // Creating a namespace uses one index entry. The caller must retain() it at once.
  SpaceId find_or_create(std::string_view name);
  index::Domain domain(SpaceId id, KeyKind kind) const {
    return index::domain_of(spaces_[id].generation, kind);
  }

  // Every slot of a namespace retains it.
  void retain(SpaceId id) { ++spaces_[id].slots; }
  void release(SpaceId id);

  // The members of a namespace are its stored objects.
  void add_member(SpaceId id, index::Slot slot);
  void remove_member(SpaceId id, index::Slot slot);
  // Call it when a member is hidden or revealed, and with false before removing a hidden member.
  void count_as_hidden(SpaceId id, bool hidden);
  std::uint64_t hidden_objects() const { return hidden_objects_; }
  std::uint64_t visible_objects() const { return visible_objects_; }
  std::uint32_t visible_count() const { return visible_count_; }
  std::uint64_t& bytes_in(SpaceId id, Tier tier) {
    return spaces_[id].bytes[static_cast<std::size_t>(tier)];
  }
  NamespaceInfo usage_of(SpaceId id) const;
  // An upper bound for iterating over ids. is_valid() selects those that are in use.
  SpaceId highest_id() const { return spaces_.highest(); }

  // Makes every key in it unreachable, in constant time. Returns how many objects it had.
  std::uint64_t invalidate(SpaceId id);
  bool is_valid(SpaceId id) const { return spaces_[id].entry != index::kNoSlot; }
  // Returns an object of an invalidated namespace, or kNoSlot.
  index::Slot any_invalid_member() const;

 private:
  struct Space {
    std::uint64_t generation = 0;
    index::Slot entry = index::kNoSlot;  // Its name's entry, until it is invalidated.
    index::Slot first_member = index::kNoSlot;
    std::uint32_t members = 0;
    std::uint32_t hidden = 0;  // How many of the members are hidden.
    std::uint32_t slots = 0;
    std::array<std::uint64_t, 2> bytes{};  // By tier.
  };
  struct Links {
    index::Slot previous;
    index::Slot next;
  };

  void unpublish(SpaceId id);

  index::Writer& index_;
  std::function<void(SpaceId)> on_end_;
  Slab<Space> spaces_;
  ChunkedArray<Links> links_;
  std::vector<SpaceId> invalid_with_members_;
  std::uint64_t last_generation_ = 0;
  std::uint64_t visible_objects_ = 0;
  std::uint64_t hidden_objects_ = 0;
  std::uint32_t visible_count_ = 0;
};

}  // namespace tiffin::store

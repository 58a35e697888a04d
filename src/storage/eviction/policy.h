// Chooses what to evict. The store decides what may be evicted; a policy only orders it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "protocol/shm/layout.h"

namespace tiffin::eviction {

enum class Rank : std::uint8_t {
  kKept,  // Never a victim: pinned, leased, being read, or the parent of a stored block.
  kNormal,
  kLast,  // A victim only when no object is kNormal.
};

// All that a policy may know of an object.
struct Item {
  index::Slot slot = index::kNoSlot;
  index::Slot parent = index::kNoSlot;  // The policy need not have it.
  std::uint64_t fingerprint = 0;        // Of its key, with all bits well mixed.
  std::uint64_t bytes = 0;
};

class EvictionPolicy {
 public:
  virtual ~EvictionPolicy() = default;

  // About how much it will hold when eviction begins.
  virtual void expect(std::uint64_t /*bytes*/) {}
  // An object starts as kKept.
  virtual void admit(const Item& item) = 0;
  // `evicted`: it was this policy's victim, and did not go for another reason.
  virtual void forget(const Item& item, bool evicted) = 0;
  virtual void touch(index::Slot slot) = 0;
  virtual void set_rank(index::Slot slot, Rank rank) = 0;
  // kNoSlot if all are kept. The victim stays until it is forgotten or kept.
  virtual index::Slot victim() = 0;
};

using MakePolicy = std::function<std::unique_ptr<EvictionPolicy>()>;

// Evicts the object whose last use is oldest.
std::unique_ptr<EvictionPolicy> make_lru_policy();
// Evicts the object with the fewest expected hits for the time that it would stay.
std::unique_ptr<EvictionPolicy> make_adaptive_policy();

}  // namespace tiffin::eviction

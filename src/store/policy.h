// Chooses what to evict. The store decides what may be evicted; a policy only orders it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "index/layout.h"

namespace tiffin::store {

enum class Rank : std::uint8_t {
  kKept,  // Never a victim: pinned, leased, being read, or the parent of a stored block.
  kNormal,
  kLast,  // A victim only when no object is kNormal.
};

class EvictionPolicy {
 public:
  virtual ~EvictionPolicy() = default;

  // An object starts as kKept.
  virtual void admit(index::Slot slot) = 0;
  virtual void forget(index::Slot slot) = 0;
  virtual void touch(index::Slot slot) = 0;
  virtual void set_rank(index::Slot slot, Rank rank) = 0;
  // kNoSlot if all are kept. The victim stays until it is forgotten or kept.
  virtual index::Slot victim() = 0;
};

using MakePolicy = std::function<std::unique_ptr<EvictionPolicy>()>;

// Evicts the object whose last use is oldest.
std::unique_ptr<EvictionPolicy> make_lru_policy();

}  // namespace tiffin::store

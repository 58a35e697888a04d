// The strict LRU eviction policy.
#include "storage/eviction/policy.h"
#include "storage/eviction/slot_heap.h"

namespace tiffin::eviction {
namespace {

// The order is a heap rather than a list, because a block that becomes evictable (when it loses its
// last child, for example) must re-enter at the position of its own last use.
class LruPolicy final : public EvictionPolicy {
 public:
  void admit(const Item& item) override { candidates_.set_priority(item.slot, ++uses_); }
  void remove(const Item& item, bool /*evicted*/) override { candidates_.erase(item.slot); }

  void touch(Slot slot) override {
    candidates_.set_priority(slot, (candidates_.priority(slot) & kEvictLastBit) | ++uses_);
  }

  void set_evictability(Slot slot, Evictability evictability) override {
    if (evictability == Evictability::kUnevictable) {
      candidates_.suspend(slot);
      return;
    }
    const std::uint64_t last_use = candidates_.priority(slot) & ~kEvictLastBit;
    candidates_.set_priority(slot,
                             last_use | (evictability == Evictability::kLast ? kEvictLastBit : 0));
    candidates_.insert(slot);
  }

  Slot victim() override { return candidates_.top(); }

 private:
  static constexpr std::uint64_t kEvictLastBit = std::uint64_t{1} << 63U;

  SlotHeap candidates_;
  std::uint64_t uses_ = 0;
};

}  // namespace

std::unique_ptr<EvictionPolicy> make_lru_policy() { return std::make_unique<LruPolicy>(); }

}  // namespace tiffin::eviction

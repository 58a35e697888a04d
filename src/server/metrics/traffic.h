// Counts the objects and bytes that enter and leave each tier, by reason.
#pragma once

#include "server/metrics/names.h"
#include "storage/store/object_table.h"

namespace tiffin::monitor {

class Traffic : public store::Watcher {
 public:
  struct OfTier {
    std::array<index::Amount, kEntranceNames.size()> entered{};
    std::array<index::Amount, kExitNames.size()> left{};
  };

  explicit Traffic(const store::ObjectTable& objects) : objects_(objects) {}

  const OfTier& operator[](std::size_t tier) const { return tiers_[tier]; }

  void on_enter(store::Slot slot, store::Tier tier, store::Entrance entrance) override {
    tiers_[place_of(tier)].entered[place_of(entrance)] += {1, objects_.size_of(slot)};
  }
  void on_exit(store::Slot slot, store::Tier tier, store::Exit exit, bool /*gone*/) override {
    tiers_[place_of(tier)].left[place_of(exit)] += {1, objects_.size_of(slot)};
  }

 private:
  const store::ObjectTable& objects_;
  std::array<OfTier, kTierNames.size()> tiers_;
};

}  // namespace tiffin::monitor

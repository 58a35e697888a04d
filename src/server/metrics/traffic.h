// Counts the objects and bytes that enter and leave each tier, by reason.
#pragma once

#include "server/metrics/names.h"
#include "storage/store/object_table.h"

namespace tiffin::metrics {

class TierTraffic : public store::Watcher {
 public:
  struct TierCounts {
    std::array<shm::ReadAmount, kInsertReasonNames.size()> inserted{};
    std::array<shm::ReadAmount, kRemovalReasonNames.size()> removed{};
  };

  explicit TierTraffic(const store::ObjectTable& objects) : objects_(objects) {}

  const TierCounts& operator[](std::size_t tier) const { return tiers_[tier]; }

  void on_insert(store::Slot slot, store::Tier tier, store::InsertReason reason) override {
    tiers_[index_of(tier)].inserted[index_of(reason)] += {1, objects_.size_of(slot)};
  }
  void on_remove(store::Slot slot, store::Tier tier, store::RemovalReason reason,
                 bool /*is_last_copy*/) override {
    tiers_[index_of(tier)].removed[index_of(reason)] += {1, objects_.size_of(slot)};
  }

 private:
  const store::ObjectTable& objects_;
  std::array<TierCounts, kTierNames.size()> tiers_;
};

}  // namespace tiffin::metrics

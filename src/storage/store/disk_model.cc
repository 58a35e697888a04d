#include "storage/store/disk_model.h"

#include <ranges>
#include <vector>

namespace tiffin::store {

DiskModel::DiskModel(Catalog& catalog, Evictor& evictor, Placement& placement,
                     std::uint64_t capacity, DiskAdmission admission)
    : catalog_(catalog),
      evictor_(evictor),
      placement_(placement),
      capacity_(capacity),
      admission_(admission),
      policy_(objects_, capacity) {
  catalog_.tiers().policy_of(Tier::kDisk).set_capacity_hint(capacity);
  catalog_.tiers().watch(policy_);
  catalog_.tiers().watch(*this);
}

DiskModel::~DiskModel() {
  catalog_.tiers().unwatch(*this);
  catalog_.tiers().unwatch(policy_);
}

void DiskModel::on_commit(std::span<const Slot> blocks) {
  if (admission_ == DiskAdmission::kAdaptive) policy_.decide(blocks);
  for (const Slot slot : blocks) {
    if (!policy_.is_rejected(slot)) write_with_ancestors(slot);
  }
}

void DiskModel::write_with_ancestors(Slot slot) {
  std::vector<Slot> chain;
  for (; objects_.is_stored(slot) && objects_[slot].copy == DiskCopy::kNone;
       slot = objects_.parent_of(slot)) {
    chain.push_back(slot);
  }
  for (const Slot block : chain | std::views::reverse) {
    const std::uint64_t size = objects_.size_of(block);
    if (size > capacity_) return;
    while (used_bytes_ + size > capacity_) {
      if (evictor_.evict_from_disk() == Progress::kFailed) return;
    }
    used_bytes_ += size;
    written_bytes_ += size;
    catalog_.set_copy(block, DiskCopy::kWritten);
  }
}

void DiskModel::load(Slot slot) {
  const std::uint64_t size = footprint(objects_.size_of(slot));
  const memory::ExtentId hole = evictor_.make_space(size, kAnyNumaNode, [] { return true; });
  if (hole == memory::kNoExtent) return;
  catalog_.begin_load(slot, placement_.allocate(hole, size, kAnyNumaNode));
  catalog_.end_load(slot, LoadOutcome::kLoaded);
}

void DiskModel::on_remove(Slot slot, Tier tier, RemovalReason /*reason*/, bool /*is_last_copy*/) {
  if (tier == Tier::kDisk) used_bytes_ -= objects_.size_of(slot);
}

}  // namespace tiffin::store

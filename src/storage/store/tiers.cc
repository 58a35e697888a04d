#include "storage/store/tiers.h"

namespace tiffin::store {
namespace {

index::Fate fate_after(Exit exit) {
  if (is_eviction(exit)) return index::Fate::kEvicted;
  if (exit == Exit::kRemoved) return index::Fate::kRemoved;
  return exit == Exit::kDamaged || exit == Exit::kStale ? index::Fate::kLost : index::Fate::kAbsent;
}

}  // namespace

void Tiers::enter(Slot slot, Tier tier, Entrance entrance) {
  policy_of(tier).admit(item_of(slot));
  objects_.spaces().bytes_in(objects_[slot].space, tier) += objects_.size_of(slot);
  if (objects_[slot].hidden) return;
  for (Watcher* watcher : watchers_) watcher->on_enter(slot, tier, entrance);
}

void Tiers::leave(Slot slot, Tier tier, Exit exit, bool gone) {
  const Exit full = tier == Tier::kMemory ? Exit::kMemoryFull : Exit::kDiskFull;
  policy_of(tier).forget(item_of(slot),
                         exit == full || exit == Exit::kIndexFull || exit == Exit::kMoved);
  objects_.spaces().bytes_in(objects_[slot].space, tier) -= objects_.size_of(slot);
  if (objects_[slot].hidden) return;
  if (gone && exit != Exit::kReplaced && exit != Exit::kInvalidated)
    index_.table().note_departure(index_.table().entry(slot).hash.get(), fate_after(exit));
  for (Watcher* watcher : watchers_) watcher->on_exit(slot, tier, exit, gone);
}

void Tiers::rank(Slot slot) {
  const Object& object = objects_[slot];
  const Rank spare_copy = is_evicted_last(slot) ? Rank::kLast : Rank::kNormal;
  const bool firm = object.pin == Pin::kHard || objects_.is_leased(slot) ||
                    lookup_leases_.contains(slot) ||
                    (object.pin == Pin::kSoft && !eviction_rules_.evict_soft_pins);
  const Rank last_copy = firm || object.anchor != kNoAnchor ? Rank::kKept : spare_copy;
  set_kept(slot, firm && object.copy == DiskCopy::kNone);
  if (quotas_.covers(slot)) {
    quotas_.set_rank(slot, last_copy);
    quotas_.set_firm(slot, footprint(objects_.size_of(slot)), firm);
  }
  if (object.copy == DiskCopy::kWritten) {
    disk_policy_->set_rank(slot, eviction_rules_.evict_from_disk ? last_copy : Rank::kKept);
    if (object.in_memory()) memory_policy_->set_rank(slot, spare_copy);
  } else {
    memory_policy_->set_rank(slot, object.copy == DiskCopy::kNone ? last_copy : Rank::kKept);
  }
}

void Tiers::touch(Slot slot) {
  if (objects_[slot].in_memory()) memory_policy_->touch(slot);
  if (objects_[slot].copy == DiskCopy::kWritten) disk_policy_->touch(slot);
  if (quotas_.covers(slot)) quotas_.touch(slot);
  for (Watcher* watcher : watchers_) watcher->on_use(slot);
}

void Tiers::set_kept(Slot slot, bool kept) {
  if (objects_[slot].counted_as_kept == kept) return;
  objects_[slot].counted_as_kept = kept;
  if (kept) {
    objects_.occupancy().kept_bytes += objects_.footprint_of(slot);
  } else {
    objects_.occupancy().kept_bytes -= objects_.footprint_of(slot);
  }
}

}  // namespace tiffin::store

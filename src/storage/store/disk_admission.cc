#include "storage/store/disk_admission.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <ranges>

namespace tiffin::store {
namespace {

// The target is the lowest share while the lost share of the simulation's hits is tolerated. Beyond
// that it rises steeply. It may pass 1, because a rejected block is offered again when it returns.
constexpr double kLowestWriteShare = 0.4;
constexpr double kToleratedHitLoss = 0.03;
constexpr double kWriteSharePerHitLoss = 30;
// A credit of this share of the disk admits every class, and as large a debt admits none.
constexpr double kMaxCreditShare = 0.25;
// What is left of the counts after each epoch.
constexpr double kHitDecay = 1 - (1.0 / (2 * DiskShadow::kEpochsPerCapacity));
constexpr double kClassDecay = 1 - (1.0 / (8 * DiskShadow::kEpochsPerCapacity));
// A class's rate of returns is halfway to the mean rate when it has offered this share of the disk.
constexpr double kPriorShare = 1.0 / 16;
// A prefix with this many branches is shared by conversations, like a system prompt.
constexpr std::uint8_t kSharedBranches = 4;

}  // namespace

void AdmissionPolicy::decide(std::span<const Slot> blocks) {
  for (const Slot slot : blocks | std::views::reverse) {
    const Block& block = blocks_[slot];
    const Slot parent = objects_.parent_of(slot);
    if (block.position > 1 && is_tracked(parent))
      blocks_[parent].suffix_length = std::max(blocks_[parent].suffix_length, block.suffix_length);
  }
  // One threshold serves the whole commit, so that a prompt is not cut at an arbitrary block.
  const double max_credit = kMaxCreditShare * static_cast<double>(shadow_.capacity());
  const double threshold = (1 + (credit_ / max_credit)) / 2;
  for (const Slot slot : blocks) {
    Block& block = blocks_[slot];
    block.awaited_class = class_of(block);
    classes_[block.awaited_class].offered_bytes += static_cast<double>(objects_.size_of(slot));
    block.is_rejected = true;
    // A parent that is only in memory could never be evicted while its children are on disk.
    if (is_disk_full_ && ranks_[block.awaited_class] > threshold && !block.has_earlier_children)
      continue;
    for (Slot admitted = slot; is_tracked(admitted) && blocks_[admitted].is_rejected;
         admitted = objects_.parent_of(admitted)) {
      blocks_[admitted].is_rejected = false;
      add_credit(-static_cast<double>(objects_.size_of(admitted)));
    }
  }
}

void AdmissionPolicy::on_insert(Slot slot, Tier tier, InsertReason reason) {
  if (objects_[slot].kind != KeyKind::kBlock) return;
  if (!is_tracked(slot)) track(slot, reason == InsertReason::kPut);
  if (reason == InsertReason::kLoaded) count_return(blocks_[slot], objects_.size_of(slot));
  if (tier != Tier::kDisk) return;
  bytes_on_disk_ += objects_.size_of(slot);
  blocks_[slot].is_rejected = false;
}

void AdmissionPolicy::on_remove(Slot slot, Tier tier, RemovalReason reason, bool is_last_copy) {
  if (!is_tracked(slot)) return;
  const std::uint64_t bytes = objects_.size_of(slot);
  if (tier == Tier::kDisk) {
    // Named values and the index also limit the blocks on disk, so their capacity is measured.
    if (reason == RemovalReason::kDiskFull || reason == RemovalReason::kIndexFull) {
      shadow_.set_capacity(bytes_on_disk_);
      is_disk_full_ = true;
    }
    bytes_on_disk_ -= bytes;
    if (bytes_on_disk_ + bytes < shadow_.capacity() / 8 * 7) is_disk_full_ = false;
  }
  if (!is_last_copy) return;
  const Block block = blocks_[slot];
  const std::uint32_t age = static_cast<std::uint16_t>(shadow_.epoch() - block.epoch);
  ghosts_.fit_to(tracked_--);
  if (is_eviction(reason)) {
    ghosts_.add(objects_.fingerprint_of(slot), {age, block.awaited_class, block.returns},
                shadow_.epoch());
  } else {
    shadow_.remove(age, bytes);
  }
  blocks_.erase(slot);
}

void AdmissionPolicy::on_use(Slot slot) {
  if (!is_tracked(slot) || blocks_[slot].tick == tick_) return;
  Block& block = blocks_[slot];
  block.is_reused = true;
  hit_bytes_ += static_cast<double>(objects_.size_of(slot));
  use_in_shadow(block, static_cast<std::uint16_t>(shadow_.epoch() - block.epoch),
                objects_.size_of(slot));
}

void AdmissionPolicy::track(Slot slot, bool is_put) {
  const std::uint64_t bytes = objects_.size_of(slot);
  Block& block = blocks_.extend_to(slot) = {.position = 1, .awaited_class = kNoClass};
  ++tracked_;
  block.has_earlier_children = objects_.key_states().had_stored_child(slot);
  const std::optional<DiskGhosts::Ghost> ghost =
      is_put ? ghosts_.extract(objects_.fingerprint_of(slot), shadow_.epoch()) : std::nullopt;
  if (ghost) {
    block.awaited_class = ghost->awaited_class;
    block.returns = ghost->returns;
    block.is_reused = true;
    count_return(block, bytes);
  } else if (is_put) {
    join_suffix(block, objects_.parent_of(slot));
  }
  block.suffix_length = block.position;
  use_in_shadow(block, ghost ? std::optional(ghost->age) : std::nullopt, bytes);
}

void AdmissionPolicy::join_suffix(Block& block, Slot parent) {
  if (!is_tracked(parent) || blocks_[parent].branches >= kSharedBranches) return;
  Block& before = blocks_[parent];
  const bool starts_suffix = before.branches++ > 0 || before.is_reused;
  block.continues_conversation = starts_suffix || before.continues_conversation;
  if (!starts_suffix) block.position += std::min<std::uint16_t>(before.position, UINT16_MAX - 1);
}

void AdmissionPolicy::count_return(Block& block, std::uint64_t bytes) {
  if (block.awaited_class != kNoClass)
    classes_[block.awaited_class].returned_bytes += static_cast<double>(bytes);
  block.awaited_class = kNoClass;
  if (block.returns < DiskGhosts::kMaxReturns) ++block.returns;
}

void AdmissionPolicy::use_in_shadow(Block& block, std::optional<std::uint32_t> age,
                                    std::uint64_t bytes) {
  block.tick = tick_;
  block.epoch = static_cast<std::uint16_t>(shadow_.epoch());
  if (shadow_.use(age, bytes)) {
    shadow_hit_bytes_ += static_cast<double>(bytes);
    return;
  }
  add_credit(write_share_ * static_cast<double>(bytes));
  if (shadow_.end_epoch_if_full()) begin_epoch();
}

std::uint8_t AdmissionPolicy::class_of(const Block& block) {
  if (block.returns > 0) return static_cast<std::uint8_t>(kNewClasses + block.returns - 1);
  return static_cast<std::uint8_t>((block.continues_conversation ? kLengthBuckets : 0) +
                                   std::bit_width(block.suffix_length));
}

void AdmissionPolicy::add_credit(double bytes) {
  const double most = kMaxCreditShare * static_cast<double>(shadow_.capacity());
  credit_ = is_disk_full_ ? std::clamp(credit_ + bytes, -most, most) : 0;
}

void AdmissionPolicy::begin_epoch() {
  // If there are hardly any hits, a few false ghosts must not look like a large loss.
  const double hit_loss = (shadow_hit_bytes_ - hit_bytes_) /
                          std::max(shadow_hit_bytes_, static_cast<double>(shadow_.capacity()) / 2);
  write_share_ =
      kLowestWriteShare + (kWriteSharePerHitLoss * std::max(0.0, hit_loss - kToleratedHitLoss));
  // Tiny counts become 0, because arithmetic on subnormal numbers is slow.
  const auto decay = [](double& bytes, double factor) { bytes = bytes > 1 ? bytes * factor : 0; };
  decay(hit_bytes_, kHitDecay);
  decay(shadow_hit_bytes_, kHitDecay);
  for (ClassStats& stats : classes_) {
    decay(stats.offered_bytes, kClassDecay);
    decay(stats.returned_bytes, kClassDecay);
  }
  rank_classes();
}

void AdmissionPolicy::rank_classes() {
  ClassStats all{.offered_bytes = 1};
  for (const ClassStats& stats : classes_) {
    all.offered_bytes += stats.offered_bytes;
    all.returned_bytes += stats.returned_bytes;
  }
  const double prior = kPriorShare * static_cast<double>(shadow_.capacity());
  const auto value_of = [&](unsigned number) {
    if (number >= kNewClasses) return static_cast<double>(number);
    return (classes_[number].returned_bytes + (prior * all.returned_bytes / all.offered_bytes)) /
           (classes_[number].offered_bytes + prior);
  };
  std::array<unsigned, kClasses> best_first{};
  std::iota(best_first.begin(), best_first.end(), 0U);
  std::ranges::stable_sort(best_first, std::greater(), value_of);
  double better_bytes = 0;
  for (const unsigned number : best_first) {
    ranks_[number] = (better_bytes + (classes_[number].offered_bytes / 2)) / all.offered_bytes;
    better_bytes += classes_[number].offered_bytes;
  }
}

}  // namespace tiffin::store

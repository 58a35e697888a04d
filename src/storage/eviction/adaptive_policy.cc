// The default eviction policy. It learns from the traffic how soon objects of each sort are used
// again, and evicts the object with the lowest hit density: the fewest expected hits per unit of
// time in the cache. The idea is that of LHD (Beckmann et al., NSDI 2018).
//
// - This file puts each object in a reuse class (reuse_class.h) whenever it is admitted or used.
// - ReuseModel estimates the hit density of each class at each age.
// - GhostCache remembers evicted keys, so that the model also sees reuses that were misses.
// - ShadowCaches simulates the learned order and LRU. While LRU does better, the policy uses LRU.
// - CohortQueue keeps the evictable objects in the chosen order.
#include <algorithm>

#include "storage/eviction/cohort_queue.h"
#include "storage/eviction/ghosts.h"
#include "storage/eviction/policy.h"
#include "storage/eviction/reuse_model.h"
#include "storage/eviction/trial.h"

namespace tiffin::eviction {
namespace {

// A prefix with this many uses (the last within kHotMaxAge epochs of the one before) or this many
// branches is shared by many conversations, like a system prompt.
constexpr std::uint8_t kCommonUses = 8;
constexpr std::uint8_t kCommonBranches = 4;
constexpr std::uint32_t kQuickEpochs = 4;
// Starting an epoch has a fixed cost, which even a tiny cache spreads over this many admissions.
constexpr std::uint32_t kMinAdmissionsPerEpoch = 16;

class AdaptivePolicy final : public EvictionPolicy {
 public:
  AdaptivePolicy() : queue_([this](Kind kind, std::uint32_t age) { return score(kind, age); }) {}

  void expect(std::uint64_t bytes) override { capacity_ = bytes; }

  void admit(const Item& item) override {
    if (is_epoch_over(item)) begin_epoch();
    last_admitted_ = item.slot;
    ++admissions_;
    admitted_bytes_ += item.bytes;
    if (!is_epoch_full_ && admissions_ >= kMinAdmissionsPerEpoch &&
        admitted_bytes_ >= capacity_ / kEpochsPerCapacity) {
      is_epoch_full_ = true;
      queue_.rescore_youngest();
    }
    ++residents_;
    resident_bytes_ += item.bytes;
    Resident& resident = objects_.extend_to(item.slot) = {.parent = item.parent};
    queue_.note_use(item.slot);
    if (const std::optional<Cohort> ghost = ghosts_.take(item.fingerprint, now_)) {
      resident.uses = 1;
      resident.kind = ghost->kind;
      resident.epoch = ghost->epoch;
      count_reuse(resident);
    } else {
      begin_life(resident);
    }
    if (Resident* const parent = parent_of(resident)) parent->child = item.slot;
  }

  void forget(const Item& item, bool evicted) override {
    set_rank(item.slot, Rank::kKept);
    const Resident resident = std::exchange(objects_[item.slot], {});
    if (evicted && !is_measured_) capacity_ = resident_bytes_;
    is_measured_ = is_measured_ || evicted;
    if (is_remembered(resident)) {
      std::optional<Cohort> lost = resident.cohort();
      if (evicted) lost = ghosts_.add(item.fingerprint, *lost, now_, residents_);
      if (lost) model_.abandon_wait(*lost);
    }
    --residents_;
    resident_bytes_ -= item.bytes;
  }

  void touch(Slot slot) override {
    Resident& resident = objects_[slot];
    const Rank rank = resident.rank;
    set_rank(slot, Rank::kKept);
    queue_.note_use(slot);
    // A request looks a block up, reads it and puts it again, so uses in one epoch count as one.
    if (resident.epoch != now_) count_reuse(resident);
    set_rank(slot, rank);
    if (Resident* const parent = parent_of(resident)) parent->child = slot;
  }

  void set_rank(Slot slot, Rank rank) override {
    Resident& resident = objects_[slot];
    if (resident.rank == rank) return;
    if (resident.rank != Rank::kKept) queue_.erase(slot, resident.place());
    resident.rank = rank;
    if (rank != Rank::kKept) queue_.insert(slot, resident.place());
  }

  Slot victim() override { return queue_.front(); }

 private:
  struct Resident {
    Cohort cohort() const { return {kind, epoch}; }
    Cohort place() const { return {rank == Rank::kLast ? CohortQueue::kLastKind : kind, epoch}; }

    Slot parent = kNoSlot;
    Slot child = kNoSlot;  // The most recently used one. Both slots may since have been reused.
    Epoch epoch = 0;       // Of the last use.
    Kind kind = 0;
    Rank rank = Rank::kKept;
    std::uint8_t uses = 0;        // Saturates. 0 means that the policy does not track this slot.
    std::uint8_t new_blocks = 0;  // Its position from 1 in the suffix that inserted it; saturates.
    std::uint8_t branches = 0;    // The number of children that were first stored under it.
  };

  bool is_remembered(const Resident& resident) const { return now_ - resident.epoch < kHorizon; }
  // Returns the parent if it was used recently enough to belong to the same request, else null.
  Resident* parent_of(const Resident& resident) {
    if (resident.parent == kNoSlot || !objects_.covers(resident.parent)) return nullptr;
    Resident& parent = objects_[resident.parent];
    return parent.uses > 0 && now_ - parent.epoch < 2 ? &parent : nullptr;
  }
  static bool is_shared(const Resident& prefix) {
    return prefix.kind == kCommon || prefix.branches >= kCommonBranches;
  }

  // Classifies an object that is neither resident nor a ghost.
  void begin_life(Resident& resident) {
    bool is_sequel = false;
    resident.new_blocks = 1;
    if (Resident* const parent = parent_of(resident); parent != nullptr && !is_shared(*parent)) {
      is_sequel = goes_on(parent->kind);
      if (is_new(parent->kind) && parent->branches == 0)
        resident.new_blocks += std::min<std::uint8_t>(parent->new_blocks, kLongestSuffix - 1);
      ++parent->branches;
      pass_over_branch(resident.parent);
    }
    resident.uses = 1;
    resident.kind = new_kind(is_sequel, suffix_for(resident.new_blocks));
    resident.epoch = now_;
    model_.begin_wait(resident.cohort());
    tell_ancestors(resident);
  }

  // A new block has branched off at `fork`, so the chain that followed `fork` before is abandoned.
  // The cost is amortised O(1): a block is marked at most once between two uses.
  void pass_over_branch(Slot fork) {
    for (Slot slot = objects_[fork].child;
         slot != kNoSlot && objects_[slot].uses > 0 && objects_[slot].parent == fork &&
         objects_[slot].kind < kPassedOver;
         fork = std::exchange(slot, objects_[slot].child)) {
      change_kind(slot, kPassedOver);
    }
  }

  // A suffix arrives one block at a time, and its length is a feature of all earlier blocks of the
  // request. So when the length enters a new bucket, this function reclassifies the ancestors. The
  // cost is amortised O(1): a block's bucket can rise only six times between two uses.
  void tell_ancestors(const Resident& newest) {
    const unsigned suffix = suffix_for(newest.new_blocks);
    if (newest.new_blocks > 1 && suffix == suffix_for(newest.new_blocks - 1U)) return;
    for (const Resident* child = &newest; const Resident* parent = parent_of(*child);
         child = parent) {
      const Kind kind = with_suffix(parent->kind, suffix);
      if (kind == parent->kind || is_shared(*parent)) return;
      change_kind(child->parent, kind);
    }
  }

  void change_kind(Slot slot, Kind kind) {
    Resident& resident = objects_[slot];
    const Rank rank = resident.rank;
    set_rank(slot, Rank::kKept);
    if (is_remembered(resident)) {
      model_.abandon_wait(resident.cohort());
      model_.begin_wait({kind, resident.epoch});
    }
    resident.kind = kind;
    set_rank(slot, rank);
  }

  // Reports a reuse to the model and reclassifies the object, which must not be in the queue.
  void count_reuse(Resident& resident) {
    const std::uint32_t age = std::min(now_ - resident.epoch, kHorizon - 1);
    if (is_remembered(resident)) {
      model_.end_wait(resident.cohort());
      trial_.count_reuse(resident.cohort());
    }
    if (resident.uses < kCommonUses) ++resident.uses;
    unsigned turn = std::min(turn_of(resident.kind) + 1, kLateTurn);
    // A block that a late turn added takes the turn number of its parent.
    if (const Resident* const parent = parent_of(resident);
        parent != nullptr && !is_shared(*parent))
      turn = std::max(turn, turn_of(parent->kind));
    if (resident.uses == kCommonUses && age < kQuickEpochs) resident.kind = kCommon;
    if (resident.kind != kCommon) resident.kind = reused_kind(turn, model_.pace_of(age));
    resident.epoch = now_;
    model_.begin_wait(resident.cohort());
  }

  // A full epoch is extended to the end of the current prompt, up to half of the capacity.
  bool is_epoch_over(const Item& next) const {
    const bool continues = next.parent != kNoSlot && next.parent == last_admitted_;
    return is_epoch_full_ && (!continues || admitted_bytes_ >= capacity_ / 2);
  }

  void begin_epoch() {
    ++now_;
    model_.begin_epoch(now_);
    // The shadow caches evict only between epochs. To compensate, their capacity is reduced by what
    // is admitted in half an epoch, the average before a reuse. Without evictions it is unlimited.
    const auto half_epoch =
        static_cast<std::uint32_t>(std::min<std::uint64_t>(admissions_, residents_) / 2);
    trial_.begin_epoch(now_, model_, is_measured_ ? residents_ - half_epoch : UINT32_MAX);
    admissions_ = 0;
    admitted_bytes_ = 0;
    is_measured_ = false;
    is_epoch_full_ = false;
    queue_.begin_epoch(now_);
  }

  std::uint16_t score(Kind kind, std::uint32_t age) const {
    if (kind == CohortQueue::kLastKind) return UINT16_MAX;
    // With equal scores the queue orders by last use, which is LRU.
    if (!trial_.favours_learning()) return 0;
    // Reuse within an epoch is not measured, so the current epoch's objects go last until it is
    // full.
    return age == 0 && !is_epoch_full_ ? UINT16_MAX - 1 : model_.score(kind, age);
  }

  ChunkedArray<Resident> objects_;
  Ghosts ghosts_;
  ReuseModel model_;
  Trial trial_;
  CohortQueue queue_;
  Epoch now_ = 0;
  Slot last_admitted_ = kNoSlot;
  std::uint32_t residents_ = 0;
  std::uint64_t resident_bytes_ = 0;
  // The resident bytes at the latest epoch's first eviction. The capacity is measured because the
  // index may fill before the memory does.
  std::uint64_t capacity_ = 0;
  bool is_measured_ = false;
  bool is_epoch_full_ = false;
  std::uint64_t admissions_ = 0;      // In the current epoch.
  std::uint64_t admitted_bytes_ = 0;  // In the current epoch.
};

}  // namespace

std::unique_ptr<EvictionPolicy> make_adaptive_policy() {
  return std::make_unique<AdaptivePolicy>();
}

}  // namespace tiffin::eviction

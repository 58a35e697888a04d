// The admission policy: decides which KV blocks are worth writing to a full disk.
//
// A write pays off only if the block "returns": it is wanted again after it has left memory. The
// policy learns the rate of returns for a few classes of blocks, and admits the best classes. As in
// CacheLib, a block that has returned before is preferred to any new one, and the threshold follows
// a target for the bytes written. That target is a share of what writing everything would take. It
// rises if the node has noticeably fewer hits than a simulated cache that writes everything.
//
// Until the disk is full, a write displaces nothing, and every block is admitted.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "storage/store/disk_ghosts.h"
#include "storage/store/disk_shadow.h"
#include "storage/store/object_table.h"

namespace tiffin::store {

class AdmissionPolicy final : public Watcher {
 public:
  AdmissionPolicy(const ObjectTable& objects, std::uint64_t disk_bytes)
      : objects_(objects), shadow_(disk_bytes) {}

  // A request may look a block up, lease it and read it, so all uses in one tick count as one.
  void set_tick(std::uint64_t tick) { tick_ = static_cast<std::uint16_t>(tick); }
  // Decides on the blocks of one commit, in order. Admitting a block also admits its ancestors.
  void decide(std::span<const Slot> blocks);
  // For a tier whose evictions the policy does not see, such as the object store.
  void set_fill(std::uint64_t capacity, bool is_full) {
    shadow_.set_capacity(capacity);
    is_disk_full_ = is_full;
  }
  bool is_rejected(Slot slot) const { return blocks_[slot].is_rejected; }

  void on_insert(Slot slot, Tier tier, InsertReason reason) override;
  void on_remove(Slot slot, Tier tier, RemovalReason reason, bool is_last_copy) override;
  void on_use(Slot slot) override;

 private:
  // A new block's class is the length of its suffix, which is the run of new blocks that its
  // request stores, and whether that continues a conversation. Any other's is its number of
  // returns.
  static constexpr unsigned kLengthBuckets = 17;
  static constexpr unsigned kNewClasses = 2 * kLengthBuckets;
  static constexpr unsigned kClasses = kNewClasses + DiskGhosts::kMaxReturns;
  static constexpr std::uint8_t kNoClass = kClasses;

  struct Block {
    std::uint16_t epoch = 0;  // This and `tick` are those of the last use.
    std::uint16_t tick = 0;
    std::uint16_t position = 0;  // From 1, in its suffix. 0 if the policy does not track the slot.
    std::uint16_t suffix_length = 0;
    std::uint8_t awaited_class = 0;  // The class that its next return counts for, or kNoClass.
    std::uint8_t returns = 0;
    std::uint8_t branches = 0;  // The new blocks that were stored directly under it. Saturates.
    bool is_reused : 1 = false;
    bool continues_conversation : 1 = false;
    bool is_rejected : 1 = false;
    bool has_earlier_children : 1 = false;
  };
  // Both decay, so that the policy follows a changing workload.
  struct ClassStats {
    double offered_bytes = 0;
    double returned_bytes = 0;
  };

  bool is_tracked(Slot slot) const { return blocks_.covers(slot) && blocks_[slot].position > 0; }
  void track(Slot slot, bool is_put);
  void join_suffix(Block& block, Slot parent);
  void count_return(Block& block, std::uint64_t bytes);
  // Uses the block in the simulated cache. `age` is empty for a block that is not remembered.
  void use_in_shadow(Block& block, std::optional<std::uint32_t> age, std::uint64_t bytes);
  static std::uint8_t class_of(const Block& block);
  void add_credit(double bytes);
  void begin_epoch();
  void rank_classes();

  const ObjectTable& objects_;
  ChunkedArray<Block> blocks_;
  std::uint32_t tracked_ = 0;
  DiskGhosts ghosts_;
  DiskShadow shadow_;
  std::array<ClassStats, kClasses> classes_{};
  // For each class, the share of the offered bytes that are better, counting half of its own.
  std::array<double, kClasses> ranks_{};
  double hit_bytes_ = 0;  // This and the next decay.
  double shadow_hit_bytes_ = 0;
  double write_share_ = 0;  // The target, as a share of the bytes that the simulation writes.
  double credit_ = 0;       // The bytes by which the admitted writes are behind the target.
  std::uint64_t bytes_on_disk_ = 0;
  bool is_disk_full_ = false;
  std::uint16_t tick_ = 0;
};

}  // namespace tiffin::store

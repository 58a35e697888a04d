// One pass over the items of a Reserve, which reserves those that fit. Making space for them can
// take long, so the pass may be spread over several turns of the event loop.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "protocol/wire/messages.h"
#include "server/cluster/cluster_member.h"

namespace tiffin::node {

// It must be destroyed under the store's lock, and then aborts the slots that were not taken.
class ReserveAttempt {
 public:
  // `cluster_member` is null on a standalone node.
  ReserveAttempt(LockedStore& locked_store, cluster::ClusterMember* cluster_member)
      TIFFIN_REQUIRES(store_mutex)
      : locked_store_(locked_store),
        store_(locked_store.store()),
        cluster_member_(cluster_member) {}
  ReserveAttempt(const ReserveAttempt&) = delete;
  ReserveAttempt& operator=(const ReserveAttempt&) = delete;
  ~ReserveAttempt() { abort(); }

  // Returns true when the pass has ended. Each call must have an equal `reserve`.
  bool advance(const wire::Reserve& reserve, store::WorkBudget& budget)
      TIFFIN_REQUIRES(store_mutex);

  // Each item is kYes (reserved), kNo (the key has a value) or kNoSpace.
  const wire::ReserveReply& reply() const { return reply_; }
  bool has_decided_any() const { return decided_ > 0; }
  // Whether an item was deferred because a spill is about to free memory for it.
  bool waits_for_spill() const { return waits_for_spill_; }
  std::vector<store::Slot> take_slots() { return std::exchange(slots_, {}); }
  // The total footprint of the items whose keys have no value.
  std::uint64_t footprint_of(const wire::Reserve& reserve) TIFFIN_REQUIRES(store_mutex);

 private:
  store::Progress begin(const wire::Reserve& reserve, store::WorkBudget& budget)
      TIFFIN_REQUIRES(store_mutex);
  // Returns false if the next item needs more work.
  bool decide_next(const wire::Reserve& reserve, store::WorkBudget& budget)
      TIFFIN_REQUIRES(store_mutex);
  void prefetch(const wire::Reserve& reserve);
  bool has_value(const wire::Reserve& reserve, std::string_view key) TIFFIN_REQUIRES(store_mutex);
  void abort();

  LockedStore& locked_store_;
  store::Store& store_;
  cluster::ClusterMember* cluster_member_;
  store::Store::EvictionGuard parents_{store_};
  wire::ReserveReply reply_;
  std::vector<store::Slot> slots_;
  // A later write of the same key, or a later block of a chain, must not overtake a deferred one.
  std::set<std::string, std::less<>> deferred_;
  std::size_t position_ = 0;
  std::size_t decided_ = 0;
  std::uint64_t remaining_bytes_ = 0;  // Of the items from `position_` on.
  std::uint64_t too_large_ = 0;        // The smallest size that is known not to fit.
  // From `position_` to `prefetched_end_`, a bit for each item, which is 0 if its key is absent.
  std::uint32_t may_exist_ = 0;
  std::size_t prefetched_end_ = 0;
  unsigned turns_for_hits_ = 0;
  bool has_begun_ = false;
  bool waits_for_spill_ = false;
};

}  // namespace tiffin::node

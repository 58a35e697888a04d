#include "server/node/reserve_attempt.h"

#include <algorithm>
#include <array>

namespace tiffin::node {

using store::Progress;

bool ReserveAttempt::advance(const wire::Reserve& reserve, store::WorkBudget& budget) {
  // The hits that clients have reported through shared memory count before victims are chosen. The
  // limit is enough for a full log, and keeps busy readers from delaying the put for ever.
  constexpr unsigned kMaxTurnsForHits = 32;
  if (!store_.drain_some_hits() && !has_begun_ && ++turns_for_hits_ < kMaxTurnsForHits) {
    budget.spend(store::WorkBudget::kSliceSteps);
    return false;
  }
  if (!has_begun_) {
    const Progress begun = begin(reserve, budget);
    if (begun != Progress::kDone) return begun == Progress::kFailed;
    has_begun_ = true;
  }
  // Other clients may have put the keys since the last turn.
  prefetched_end_ = position_;
  for (; position_ < reserve.items.size(); ++position_, may_exist_ >>= 1U) {
    if (budget.is_spent()) return false;
    if (position_ == prefetched_end_) prefetch(reserve);
    if (!decide_next(reserve, budget)) return false;
    budget.spend();
    remaining_bytes_ -= reserve.items[position_].size;
    if (reserve.atomic && !deferred_.empty()) {
      // Two atomic puts that each kept a part could deadlock.
      abort();
      std::ranges::fill(reply_.items, wire::ReserveReply::Item{});
      decided_ = 0;
      break;
    }
  }
  return true;
}

std::uint64_t ReserveAttempt::footprint_of(const wire::Reserve& reserve) {
  std::uint64_t bytes = 0;
  for (const wire::Reserve::Item& item : reserve.items) {
    if (!has_value(reserve, item.key)) bytes += footprint(item.size);
  }
  return bytes;
}

Progress ReserveAttempt::begin(const wire::Reserve& reserve, store::WorkBudget& budget) {
  reply_.items.resize(reserve.items.size());
  if (reserve.atomic) {
    const std::uint64_t bytes = footprint_of(reserve);
    // Waiting for a spill avoids evicting values that other nodes have space for. The 0 is the
    // number of bytes that follow, since an atomic put asks for all at once.
    waits_for_spill_ =
        cluster_member_ != nullptr && bytes > 0 && cluster_member_->spiller().should_wait(bytes, 0);
    const Progress fits = waits_for_spill_
                              ? Progress::kFailed
                              : store_.may_fit(reserve.scope.namespace_name, bytes, budget);
    if (fits != Progress::kDone) return fits;
  }
  // All parents are protected before anything is reserved: a prompt has a chain for each layer
  // group, and one chain must not grow by evicting another.
  for (const wire::Reserve::Item& item : reserve.items) {
    if (!item.parent.empty()) parents_.add(reserve.scope, item.parent);
    remaining_bytes_ += item.size;
  }
  // 0 refuses everything until the disk catches up.
  const bool must_wait =
      locked_store_.disk().writes().must_wait(reserve.scope.kind, reserve.pin.pin);
  too_large_ = must_wait ? 0 : store_.capacity() + 1;
  slots_.reserve(reserve.items.size());
  return Progress::kDone;
}

bool ReserveAttempt::decide_next(const wire::Reserve& reserve, store::WorkBudget& budget) {
  const wire::Reserve::Item& item = reserve.items[position_];
  if ((may_exist_ & 1U) != 0 && has_value(reserve, item.key) &&
      store_.touch(reserve.scope, item.key)) {
    reply_.items[position_].outcome = wire::Outcome::kNo;
    ++decided_;
    return true;
  }
  // The client sets `reject_children` if a block in an earlier request of this put did not fit.
  const bool starved = reserve.reject_children || !deferred_.empty();
  if (item.size < too_large_ && !deferred_.contains(item.key) &&
      (item.parent.empty() || !starved)) {
    const bool spills =
        cluster_member_ != nullptr && !reserve.atomic &&
        cluster_member_->spiller().should_wait(item.size, remaining_bytes_ - item.size);
    const store::Reserved reserved =
        spills ? store::Reserved()
               : store_.try_reserve(reserve.scope, item.key, item.parent, item.size,
                                    reserve.preferred_numa_node, budget);
    if (reserved.is_pending) return false;
    if (reserved.slot != store::kNoSlot) {
      store_.set_element_bytes(reserved.slot, reserve.element_bytes);
      store_.mark_as_from_client(reserved.slot);
      slots_.push_back(reserved.slot);
      reply_.items[position_] = {wire::Outcome::kYes, store_.offset_of(reserved.slot)};
      ++decided_;
      return true;
    }
    waits_for_spill_ = waits_for_spill_ || spills;
    too_large_ = item.size;
  }
  deferred_.emplace(item.key);
  return true;
}

void ReserveAttempt::prefetch(const wire::Reserve& reserve) {
  std::array<std::string_view, shm::Writer::kMaxPrefetched> keys;
  const std::size_t count = std::min(keys.size(), reserve.items.size() - position_);
  for (std::size_t i = 0; i < count; ++i) keys[i] = reserve.items[position_ + i].key;
  may_exist_ = store_.objects().prefetch(reserve.scope, std::span(keys).first(count));
  prefetched_end_ = position_ + count;
}

// A node that has lost its membership lease, or is still recovering, cannot tell whether its named
// key is current. It then treats the key as absent, and the commit checks again.
bool ReserveAttempt::has_value(const wire::Reserve& reserve, std::string_view key) {
  return !reserve.overwrite && store_.contains(reserve.scope, key) &&
         (reserve.scope.kind == KeyKind::kBlock || locked_store_.serves_named_keys());
}

void ReserveAttempt::abort() {
  for (const store::Slot slot : take_slots()) store_.abort(slot);
}

}  // namespace tiffin::node

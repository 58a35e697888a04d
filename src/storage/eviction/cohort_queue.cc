#include "storage/eviction/cohort_queue.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace tiffin::eviction {
namespace {

constexpr unsigned kUseBits = 48;
constexpr std::uint64_t kMaxUse = (std::uint64_t{1} << kUseBits) - 1;

}  // namespace

void CohortQueue::insert(Slot slot, Cohort cohort) {
  const ListId id = list_of(cohort);
  List& list = lists_[id];
  const Slot before = find_predecessor(list, links_[slot].last_use);
  const Slot after = before != kNoSlot ? links_[before].next : list.first;
  join(list, before, slot);
  join(list, slot, after);
  if (before == kNoSlot) update_priority(id);
}

void CohortQueue::erase(Slot slot, Cohort cohort) {
  const ListId id = list_of(cohort);
  const Links links = links_[slot];
  join(lists_[id], links.previous, links.next);
  if (links.previous == kNoSlot) update_priority(id);
}

void CohortQueue::begin_epoch(Epoch now) {
  for (ReuseClass reuse_class = 0; reuse_class <= kEvictLastClass; ++reuse_class) {
    const ListId id = list_of({reuse_class, now - kHorizon});
    const List expired = std::exchange(lists_[id], {});
    if (expired.first == kNoSlot) continue;
    order_.erase(id);
    const ListId beyond_horizon = list_of({reuse_class, now_ - kHorizon});
    join(lists_[beyond_horizon], lists_[beyond_horizon].last, expired.first);
    lists_[beyond_horizon].last = expired.last;
    update_priority(beyond_horizon);
  }
  now_ = now;
  use_base_ = uses_ - std::min(uses_, kMaxUse / 2);
  const std::vector<ListId> ids = order_.members();
  for (const ListId id : ids) update_priority(id);
}

void CohortQueue::rescore_current_epoch() {
  for (ReuseClass reuse_class = 0; reuse_class < kReuseClasses; ++reuse_class)
    update_priority(list_of({reuse_class, now_}));
}

CohortQueue::ListId CohortQueue::list_of(Cohort cohort) const {
  const std::uint32_t column = now_ - cohort.epoch < kHorizon ? cohort.epoch % kHorizon : kHorizon;
  return 1 + (cohort.reuse_class * kListsPerClass) + column;
}

// Returns the slot after which to insert, so that an object that was unevictable for a while
// regains its LRU position. The search is bounded, since the order within a cohort matters little.
Slot CohortQueue::find_predecessor(const List& list, std::uint64_t last_use) const {
  constexpr unsigned kMaxSteps = 16;
  if (list.first == kNoSlot || links_[list.last].last_use < last_use) return list.last;
  if (last_use < links_[list.first].last_use) return kNoSlot;
  if (last_use - links_[list.first].last_use < links_[list.last].last_use - last_use) {
    Slot before = list.first;
    for (unsigned step = 0; step < kMaxSteps && links_[links_[before].next].last_use < last_use;
         ++step) {
      before = links_[before].next;
    }
    return before;
  }
  Slot before = list.last;
  for (unsigned step = 0; step < kMaxSteps && links_[before].last_use > last_use; ++step)
    before = links_[before].previous;
  return before;
}

void CohortQueue::join(List& list, Slot before, Slot after) {
  (before != kNoSlot ? links_[before].next : list.first) = after;
  (after != kNoSlot ? links_[after].previous : list.last) = before;
}

void CohortQueue::update_priority(ListId id) {
  const Slot first = lists_[id].first;
  if (first == kNoSlot) return order_.erase(id);
  const auto reuse_class = static_cast<ReuseClass>((id - 1) / kListsPerClass);
  const std::uint32_t column = (id - 1) % kListsPerClass;
  const std::uint64_t score =
      score_(reuse_class, column < kHorizon ? (now_ - column) % kHorizon : kHorizon);
  const std::uint64_t use = std::max(links_[first].last_use, use_base_);
  order_.set_priority(id, (score << kUseBits) | std::min(use - use_base_, kMaxUse));
  order_.insert(id);
}

}  // namespace tiffin::eviction

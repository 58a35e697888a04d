#include "kv/block_manager/page_pool.h"

namespace tiffin::paging {

using kv::Attention;

PagePool::PagePool(const kv::Group& group, std::uint64_t pages, bool partial_reuse)
    : capacity_(pages),
      index_(group.attention == Attention::kFull,
             partial_reuse && group.attention != Attention::kRecurrent) {}

void PagePool::release(PageId page) {
  if (--holders_[page] > 0) return;
  if (index_[page]) {
    queue_.push_back(page, worth_[page].priority);
  } else {
    empty_.push_back(page);
  }
}

PageId PagePool::take(std::vector<Evicted>& evicted) {
  if (empty_pages() == 0) {
    const PageId victim = next_victim();
    hold(victim);
    evicted.push_back(take_over(victim));
    return victim;
  }
  if (empty_.empty()) {
    empty_.push_back(static_cast<PageId>(holders_.size()));
    holders_.emplace_back();
    worth_.emplace_back();
    named_cold_.push_back(false);
    index_.add_page();
    queue_.add_page();
  }
  const PageId page = empty_.back();
  empty_.pop_back();
  holders_[page] = 1;
  return page;
}

// Leaves go first. A parked block is taken only when nothing else is free, which can happen when a
// sequence computed its own copy of a prefix and holds the blocks that extend it.
PageId PagePool::next_victim() {
  PageId page = queue_.front();
  for (; !queue_.is_parked(page) && index_.is_extended(page); page = queue_.front()) {
    queue_.erase(page);
    queue_.push_back(page, EvictionQueue::kParked);
  }
  return page;
}

Evicted PagePool::take_over(PageId page) {
  Evicted evicted{page, index_[page].value(), worth_[page].priority};
  set_worth(page, {});
  named_cold_[page] = false;
  const PageId parent = index_.erase(page);
  // It had reached the front before it was parked.
  if (parent != kNoPage && queue_.is_parked(parent)) {
    queue_.erase(parent);
    queue_.push_front(parent, worth_[parent].priority);
  }
  return evicted;
}

bool PagePool::publish(PageId page, Block block, Worth worth) {
  if (!index_.insert(page, std::move(block))) return false;
  set_worth(page, worth);
  return true;
}

void PagePool::set_worth(PageId page, Worth worth) {
  const Worth before = std::exchange(worth_[page], worth);
  if (before.until != Time::max()) lapses_.erase({before.until, page});
  if (worth.until != Time::max()) lapses_.emplace(worth.until, page);
  if (worth.priority != before.priority && queue_.contains(page) && !queue_.is_parked(page)) {
    queue_.erase(page);
    queue_.push_back(page, worth.priority);
  }
}

void PagePool::lapse(Time now) {
  while (!lapses_.empty() && lapses_.begin()->first <= now) set_worth(lapses_.begin()->second, {});
}

std::vector<PageId> PagePool::newly_cold(std::uint64_t count, unsigned least_priority) {
  std::vector<PageId> cold;
  PageId page = queue_.front();
  for (std::uint64_t seen = empty_pages(); seen < count && page != kNoPage; ++seen) {
    if (!named_cold_[page] && index_[page].value().link &&
        worth_[page].priority >= least_priority) {
      cold.push_back(page);
    }
    page = queue_.after(page);
  }
  if (2 * cold.size() < count) return {};
  for (const PageId named : cold) named_cold_[named] = true;
  return cold;
}

}  // namespace tiffin::paging

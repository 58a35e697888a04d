#include "kv/block_manager/page_pool.h"

namespace tiffin::block_manager {

using kv::Attention;

PagePool::PagePool(const kv::Group& group, std::uint64_t pages, bool partial_reuse)
    : capacity_(pages),
      index_(group.attention == Attention::kFull,
             partial_reuse && group.attention != Attention::kRecurrent) {}

void PagePool::release(PageId page) {
  if (--ref_counts_[page] > 0) return;
  if (index_[page]) {
    queue_.push_back(page, priorities_[page].level);
  } else {
    empty_.push_back(page);
  }
}

PageId PagePool::allocate(std::vector<Evicted>& evicted) {
  if (empty_pages() == 0) {
    const PageId victim = next_victim();
    add_reference(victim);
    evicted.push_back(evict(victim));
    return victim;
  }
  if (empty_.empty()) {
    empty_.push_back(static_cast<PageId>(ref_counts_.size()));
    ref_counts_.emplace_back();
    priorities_.emplace_back();
    reported_as_candidate_.push_back(false);
    index_.add_page();
    queue_.add_page();
  }
  const PageId page = empty_.back();
  empty_.pop_back();
  ref_counts_[page] = 1;
  return page;
}

// Leaves are evicted first. A parked block is evicted only if nothing else is free. That can happen
// when a sequence computed its own copy of a prefix and references the children.
PageId PagePool::next_victim() {
  PageId page = queue_.front();
  for (; !queue_.is_parked(page) && index_.has_children(page); page = queue_.front()) {
    queue_.erase(page);
    queue_.push_back(page, EvictionQueue::kParked);
  }
  return page;
}

Evicted PagePool::evict(PageId page) {
  Evicted evicted{page, index_[page].value(), priorities_[page].level};
  set_priority(page, {});
  reported_as_candidate_[page] = false;
  const PageId parent = index_.erase(page);
  // The parent was at the front of the queue when it was parked, so it returns to the front.
  if (parent != kNoPage && queue_.is_parked(parent)) {
    queue_.erase(parent);
    queue_.push_front(parent, priorities_[parent].level);
  }
  return evicted;
}

bool PagePool::publish(PageId page, Block block, Priority priority) {
  if (!index_.insert(page, std::move(block))) return false;
  set_priority(page, priority);
  return true;
}

void PagePool::set_priority(PageId page, Priority priority) {
  const Priority before = std::exchange(priorities_[page], priority);
  if (before.expires_at != Time::max()) expirations_.erase({before.expires_at, page});
  if (priority.expires_at != Time::max()) expirations_.emplace(priority.expires_at, page);
  if (priority.level != before.level && queue_.contains(page) && !queue_.is_parked(page)) {
    queue_.erase(page);
    queue_.push_back(page, priority.level);
  }
}

void PagePool::expire_priorities(Time now) {
  while (!expirations_.empty() && expirations_.begin()->first <= now)
    set_priority(expirations_.begin()->second, {});
}

std::vector<PageId> PagePool::next_eviction_candidates(std::uint64_t count, unsigned min_priority) {
  std::vector<PageId> candidates;
  PageId page = queue_.front();
  for (std::uint64_t seen = empty_pages(); seen < count && page != kNoPage; ++seen) {
    if (!reported_as_candidate_[page] && index_[page].value().block_hash &&
        priorities_[page].level >= min_priority) {
      candidates.push_back(page);
    }
    page = queue_.after(page);
  }
  if (2 * candidates.size() < count) return {};
  for (const PageId candidate : candidates) reported_as_candidate_[candidate] = true;
  return candidates;
}

}  // namespace tiffin::block_manager

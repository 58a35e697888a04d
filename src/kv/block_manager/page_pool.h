// The pages of one pool, with their reference counts and reusable contents.
//
// A page is referenced, free with a reusable block, or empty. A page with an indexed block is never
// written. Any other page may be written if exactly one sequence references it.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "kv/block_manager/block_index.h"
#include "kv/block_manager/eviction_queue.h"
#include "util/clock.h"

namespace tiffin::block_manager {

// An eviction priority, and the time at which it reverts to the default.
struct Priority {
  unsigned level = kv::kDefaultPriority;
  Time expires_at = Time::max();
};

// A block that was just evicted. Its bytes are still in the page.
struct Evicted {
  PageId page;
  Block block;
  unsigned priority;
};

class PagePool {
 public:
  PagePool(const kv::Group& group, std::uint64_t pages, bool partial_reuse);

  std::uint64_t free_pages() const { return empty_pages() + queue_.size(); }
  std::uint64_t empty_pages() const { return capacity_ - ref_counts_.size() + empty_.size(); }
  std::uint32_t ref_count(PageId page) const { return ref_counts_[page]; }
  const BlockIndex& index() const { return index_; }

  void add_reference(PageId page) {
    if (ref_counts_[page]++ == 0) queue_.erase(page);
  }
  void release(PageId page);
  // Requires a free page, and returns it referenced. Appends its block, if any, to `evicted`.
  PageId allocate(std::vector<Evicted>& evicted);
  // Evicts the block from a page that only the caller references, so that the page can be written.
  Evicted evict(PageId page);

  // Makes a referenced page reusable. Returns false if another page already has the block.
  bool publish(PageId page, Block block, Priority priority);
  void set_priority(PageId page, Priority priority);
  bool has_expiring_priority() const { return !expirations_.empty(); }
  void expire_priorities(Time now);

  // Returns the full blocks that the next `count` allocations would evict, that have at least
  // `min_priority`, and that no earlier call returned. Returns none while they are too few to
  // justify a transfer.
  std::vector<PageId> next_eviction_candidates(std::uint64_t count, unsigned min_priority);

 private:
  PageId next_victim();

  std::uint64_t capacity_;
  // The next five members grow as pages are first used.
  std::vector<std::uint32_t> ref_counts_;
  std::vector<Priority> priorities_;
  std::vector<bool> reported_as_candidate_;
  BlockIndex index_;
  EvictionQueue queue_;

  std::vector<PageId> empty_;
  std::set<std::pair<Time, PageId>> expirations_;
};

}  // namespace tiffin::block_manager

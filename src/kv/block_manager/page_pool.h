// One pool's pages: who holds each, and what it can be reused for.
//
// A page is held, or free with a block that can be reused, or empty. A page with a block is never
// written; one without may be, if a single sequence holds it.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "kv/block_manager/block_index.h"
#include "kv/block_manager/eviction_queue.h"
#include "util/clock.h"

namespace tiffin::paging {

// A priority, and when it lapses.
struct Worth {
  unsigned priority = kv::kDefaultPriority;
  Time until = Time::max();
};

// A block that has just lost its page. The bytes are still there.
struct Evicted {
  PageId page;
  Block block;
  unsigned priority;
};

class PagePool {
 public:
  PagePool(const kv::Group& group, std::uint64_t pages, bool partial_reuse);

  std::uint64_t free_pages() const { return empty_pages() + queue_.size(); }
  std::uint64_t empty_pages() const { return capacity_ - holders_.size() + empty_.size(); }
  std::uint32_t holders(PageId page) const { return holders_[page]; }
  const BlockIndex& index() const { return index_; }

  void hold(PageId page) {
    if (holders_[page]++ == 0) queue_.erase(page);
  }
  void release(PageId page);
  // Holds a free page, which there must be. Adds to `evicted` if that had a block.
  PageId take(std::vector<Evicted>& evicted);
  // Takes the block off a page that the caller alone holds, so that it can be written.
  Evicted take_over(PageId page);

  // Makes a held page reusable. False if another page has the block.
  bool publish(PageId page, Block block, Worth worth);
  void set_worth(PageId page, Worth worth);
  bool has_lapsing_worth() const { return !lapses_.empty(); }
  void lapse(Time now);

  // Those whole blocks among the next `count` to be evicted that this has not named before; or
  // none, while they are too few to be worth a transfer.
  std::vector<PageId> newly_cold(std::uint64_t count, unsigned least_priority);

 private:
  PageId next_victim();

  std::uint64_t capacity_;
  // These grow as pages are first used.
  std::vector<std::uint32_t> holders_;
  std::vector<Worth> worth_;
  std::vector<bool> named_cold_;
  BlockIndex index_;
  EvictionQueue queue_;

  std::vector<PageId> empty_;
  std::set<std::pair<Time, PageId>> lapses_;
};

}  // namespace tiffin::paging

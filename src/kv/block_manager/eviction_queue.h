// Keeps a pool's free pages in the order in which their blocks are evicted.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "tiffin/block_manager.h"

namespace tiffin::block_manager {

using kv::kNoPage;
using kv::PageId;

// One linked list per priority, followed by a list of "parked" blocks, which have children and are
// evicted last. Every update takes constant time.
class EvictionQueue {
 public:
  static constexpr unsigned kParked = kv::kMaxPriority + 1;

  void add_page() { entries_.emplace_back(); }
  std::uint64_t size() const { return size_; }
  bool contains(PageId page) const { return entries_[page].list != kNoList; }
  bool is_parked(PageId page) const { return entries_[page].list == kParked; }

  void push_back(PageId page, unsigned list) { insert(page, list, lists_[list].last, kNoPage); }
  void push_front(PageId page, unsigned list) { insert(page, list, kNoPage, lists_[list].first); }

  void erase(PageId page) {
    Entry& entry = entries_[page];
    (entry.previous != kNoPage ? entries_[entry.previous].next : lists_[entry.list].first) =
        entry.next;
    (entry.next != kNoPage ? entries_[entry.next].previous : lists_[entry.list].last) =
        entry.previous;
    entry.list = kNoList;
    --size_;
  }

  // These return kNoPage at the end of the queue.
  PageId front() const { return first_from(0); }
  PageId after(PageId page) const {
    const Entry& entry = entries_[page];
    return entry.next != kNoPage ? entry.next : first_from(entry.list + 1);
  }

 private:
  static constexpr unsigned kNoList = kParked + 1;

  struct Entry {
    PageId previous = kNoPage;
    PageId next = kNoPage;
    unsigned list = kNoList;
  };
  struct List {
    PageId first = kNoPage;
    PageId last = kNoPage;
  };

  void insert(PageId page, unsigned list, PageId previous, PageId next) {
    entries_[page] = {previous, next, list};
    (previous != kNoPage ? entries_[previous].next : lists_[list].first) = page;
    (next != kNoPage ? entries_[next].previous : lists_[list].last) = page;
    ++size_;
  }

  PageId first_from(unsigned list) const {
    while (list < kNoList && lists_[list].first == kNoPage) ++list;
    return list < kNoList ? lists_[list].first : kNoPage;
  }

  std::vector<Entry> entries_;
  std::array<List, kNoList> lists_;
  std::uint64_t size_ = 0;
};

}  // namespace tiffin::block_manager

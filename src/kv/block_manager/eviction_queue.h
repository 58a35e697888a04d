// The order in which a pool's free pages give up their blocks.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "tiffin/block_manager.h"

namespace tiffin::paging {

using kv::kNoPage;
using kv::PageId;

// A list for each priority, and a last one for blocks that others extend. Every change is O(1).
class EvictionQueue {
 public:
  static constexpr unsigned kParked = kv::kMaxPriority + 1;

  void add_page() { links_.emplace_back(); }
  std::uint64_t size() const { return size_; }
  bool contains(PageId page) const { return links_[page].list != kNoList; }
  bool is_parked(PageId page) const { return links_[page].list == kParked; }

  void push_back(PageId page, unsigned list) { insert(page, list, lists_[list].last, kNoPage); }
  void push_front(PageId page, unsigned list) { insert(page, list, kNoPage, lists_[list].first); }

  void erase(PageId page) {
    Link& link = links_[page];
    (link.previous != kNoPage ? links_[link.previous].next : lists_[link.list].first) = link.next;
    (link.next != kNoPage ? links_[link.next].previous : lists_[link.list].last) = link.previous;
    link.list = kNoList;
    --size_;
  }

  // kNoPage if there is none.
  PageId front() const { return first_from(0); }
  PageId after(PageId page) const {
    const Link& link = links_[page];
    return link.next != kNoPage ? link.next : first_from(link.list + 1);
  }

 private:
  static constexpr unsigned kNoList = kParked + 1;

  struct Link {
    PageId previous = kNoPage;
    PageId next = kNoPage;
    unsigned list = kNoList;
  };
  struct List {
    PageId first = kNoPage;
    PageId last = kNoPage;
  };

  void insert(PageId page, unsigned list, PageId previous, PageId next) {
    links_[page] = {previous, next, list};
    (previous != kNoPage ? links_[previous].next : lists_[list].first) = page;
    (next != kNoPage ? links_[next].previous : lists_[list].last) = page;
    ++size_;
  }

  PageId first_from(unsigned list) const {
    while (list < kNoList && lists_[list].first == kNoPage) ++list;
    return list < kNoList ? lists_[list].first : kNoPage;
  }

  std::vector<Link> links_;
  std::array<List, kNoList> lists_;
  std::uint64_t size_ = 0;
};

}  // namespace tiffin::paging

#include "storage/disk/range_set.h"

#include <algorithm>

namespace tiffin::disk {

void RangeSet::add(std::uint64_t start, std::uint64_t end) {
  if (start >= end) return;
  auto next = first_ending_after(start - std::min<std::uint64_t>(start, 1));
  for (; next != ends_.end() && next->first <= end; next = ends_.erase(next)) {
    start = std::min(start, next->first);
    end = std::max(end, next->second);
  }
  ends_.emplace_hint(next, start, end);
}

void RangeSet::remove(std::uint64_t start, std::uint64_t end) {
  if (start >= end) return;
  for (auto next = first_ending_after(start); next != ends_.end() && next->first < end;) {
    const auto [old_start, old_end] = *next;
    next = ends_.erase(next);
    if (old_start < start) ends_.emplace_hint(next, old_start, start);
    if (old_end > end) ends_.emplace_hint(next, end, old_end);
  }
}

std::vector<Piece> RangeSet::extract(std::uint64_t from, std::size_t max_ranges,
                                     std::uint64_t max_bytes) {
  std::vector<Piece> taken;
  for (auto next = first_ending_after(from);
       next != ends_.end() && taken.size() < max_ranges && max_bytes > 0; ++next) {
    taken.push_back({next->first, std::min(next->second - next->first, max_bytes)});
    max_bytes -= taken.back().bytes;
  }
  if (!taken.empty()) remove(taken.front().offset, taken.back().offset + taken.back().bytes);
  return taken;
}

RangeSet::Ends::iterator RangeSet::first_ending_after(std::uint64_t offset) {
  const auto next = ends_.upper_bound(offset);
  return next != ends_.begin() && std::prev(next)->second > offset ? std::prev(next) : next;
}

}  // namespace tiffin::disk

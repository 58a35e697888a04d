// A set of byte ranges in which adjacent and overlapping ranges are merged.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "storage/disk/format.h"

namespace tiffin::disk {

class RangeSet {
 public:
  // Both do nothing unless `start` is below `end`.
  void add(std::uint64_t start, std::uint64_t end);
  void remove(std::uint64_t start, std::uint64_t end);
  // Removes and returns the lowest ranges that end after `from`, up to both limits.
  std::vector<Piece> extract(std::uint64_t from, std::size_t max_ranges, std::uint64_t max_bytes);

 private:
  using Ends = std::map<std::uint64_t, std::uint64_t>;

  Ends::iterator first_ending_after(std::uint64_t offset);

  Ends ends_;  // Maps the start of each range to its end.
};

}  // namespace tiffin::disk

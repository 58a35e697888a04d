// The allocator and the heap, each against a plain model.
#include <map>
#include <set>

#include "eviction/slot_heap.h"
#include "memory/allocator.h"
#include "support.h"

namespace tiffin::test {
namespace {

using memory::ExtentId;
using memory::kNoExtent;

void expect_tiling(const memory::Allocator& allocator,
                   const std::map<ExtentId, std::uint64_t>& live) {
  std::uint64_t end = 0;
  std::uint64_t free = 0;
  std::map<ExtentId, std::uint64_t> used;
  bool after_hole = false;
  for (ExtentId at = allocator.lowest(); at != kNoExtent; at = allocator[at].above) {
    const memory::Extent& extent = allocator[at];
    ASSERT_EQ(extent.offset, end);
    ASSERT_FALSE(after_hole && extent.is_hole);
    after_hole = extent.is_hole;
    end += extent.size;
    (extent.is_hole ? free : used[at]) += extent.size;
  }
  ASSERT_EQ(end, allocator.capacity());
  ASSERT_EQ(free, allocator.free_bytes());
  ASSERT_EQ(used, live);
}

TEST(Allocator, AlwaysTilesTheArena) {
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    memory::Allocator allocator((8 * kMiB) + (seed * 1000));
    std::map<ExtentId, std::uint64_t> live;
    for (int step = 0; step < 2000; ++step) {
      const std::uint64_t size = footprint(1 + random.below(std::size_t{1} << random.below(21)));
      const ExtentId hole = allocator.find_hole(size);
      if (hole != kNoExtent && (live.empty() || !random.one_in(3))) {
        ASSERT_GE(allocator[hole].size, size);
        allocator.take(hole, size);
        live[hole] = size;
        continue;
      }
      const ExtentId chosen =
          std::next(live.begin(), static_cast<int>(random.below(live.size())))->first;
      const ExtentId below = allocator[chosen].below;
      if (below != kNoExtent && allocator[below].is_hole && random.one_in(2)) {
        allocator.slide_down(chosen);
      } else {
        allocator.release(chosen);
        live.erase(chosen);
      }
      if (step % 8 == 0) {
        ASSERT_NO_FATAL_FAILURE(expect_tiling(allocator, live));
      }
    }
    for (const auto& [id, size] : live) allocator.release(id);
    EXPECT_NE(allocator.find_hole(allocator.capacity()), kNoExtent);
  }
}

TEST(SlotHeap, AgreesWithASortedSet) {
  Random random(1);
  eviction::SlotHeap heap;
  std::set<std::pair<std::uint64_t, index::Slot>> model;
  for (std::uint64_t step = 0; step < 20'000; ++step) {
    const auto slot = static_cast<index::Slot>(1 + random.below(300));
    if (heap.contains(slot)) model.erase({heap.priority(slot), slot});
    if (random.one_in(3)) {
      heap.erase(slot);
    } else {
      heap.set_priority(slot, (random.below(1000) << 20U) + step);
      heap.insert(slot);
      model.emplace(heap.priority(slot), slot);
    }
    ASSERT_EQ(heap.size(), model.size());
    ASSERT_EQ(heap.top(), model.empty() ? index::kNoSlot : model.begin()->second);
  }
}

}  // namespace
}  // namespace tiffin::test

// Tests the allocators, the slot heap and the chunked array, mostly against simple models.
#include <sys/mman.h>

#include <map>
#include <set>

#include "storage/eviction/slot_heap.h"
#include "storage/memory/allocator.h"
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

// Compares each segment's free bytes, and its search for a hole, with a walk over all extents.
void expect_segments(const memory::Allocator& allocator, const std::vector<std::uint64_t>& starts) {
  for (memory::SegmentId segment = 0; segment < starts.size(); ++segment) {
    const std::uint64_t end =
        segment + 1 < starts.size() ? starts[segment + 1] : allocator.capacity();
    std::uint64_t free = 0;
    std::uint64_t largest = 0;
    for (ExtentId at = allocator.lowest(); at != kNoExtent; at = allocator[at].above) {
      const std::uint64_t from = std::max(allocator[at].offset, starts[segment]);
      const std::uint64_t to = std::min(allocator[at].range().end, end);
      if (!allocator[at].is_hole || from >= to) continue;
      free += to - from;
      largest = std::max(largest, to - from);
    }
    ASSERT_EQ(allocator.free_bytes_in(segment), free);
    ASSERT_EQ(allocator.find_hole_in(segment, largest + kGranuleBytes), kNoExtent);
    // The search may miss a hole that is barely large enough, but not one of twice the size.
    if (largest > 0) {
      ASSERT_NE(allocator.find_hole_in(segment, footprint(largest / 2)), kNoExtent);
    }
  }
}

TEST(Allocator, AlwaysTilesTheArena) {
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    // From one segment to five, some of which are smaller than the largest extents.
    std::vector<std::uint64_t> starts{0};
    while (starts.size() <= seed % 5)
      starts.push_back(starts.back() + footprint(1 + random.below(2 * kMiB - kKiB)));
    memory::Allocator allocator((8 * kMiB) + (seed * 1000), std::span(starts).subspan(1));
    std::map<ExtentId, std::uint64_t> live;
    for (int step = 0; step < 2000; ++step) {
      const std::uint64_t size = footprint(1 + random.below(std::size_t{1} << random.below(21)));
      const auto segment = static_cast<memory::SegmentId>(random.below(starts.size()));
      const bool anywhere = random.one_in(2);
      const ExtentId hole =
          anywhere ? allocator.find_hole(size) : allocator.find_hole_in(segment, size);
      if (hole == kNoExtent && live.empty()) continue;
      if (hole != kNoExtent && (live.empty() || !random.one_in(3))) {
        const memory::Range range =
            anywhere ? allocator[hole].range() : allocator.part_in(segment, hole);
        ASSERT_TRUE(allocator[hole].is_hole);
        ASSERT_GE(range.size(), size);
        live[allocator.allocate_at(hole, range.begin, size)] = size;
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
        ASSERT_NO_FATAL_FAILURE(expect_segments(allocator, starts));
      }
    }
    for (const auto& [id, size] : live) allocator.release(id);
    EXPECT_NE(allocator.find_hole(allocator.capacity()), kNoExtent);
  }
}

TEST(IdAllocator, ReusesTheLowestIdFirst) {
  Random random(1);
  IdAllocator ids;
  std::set<std::uint32_t> released;
  while (ids.highest() < 600'000) ids.allocate();
  for (int step = 0; step < 20'000; ++step) {
    if (const auto id = static_cast<std::uint32_t>(1 + random.below(ids.highest()));
        random.one_in(2) && released.insert(id).second) {
      ids.release(id);
    } else {
      const std::uint32_t expected =
          released.empty() ? ids.highest() + 1 : released.extract(released.begin()).value();
      ASSERT_EQ(ids.allocate(), expected);
    }
    ASSERT_EQ(ids.in_use(), ids.highest() - released.size());
  }
}

TEST(ChunkedArray, GivesBackThePagesOfErasedElements) {
  constexpr std::uint32_t kStep = 4096;
  constexpr std::uint32_t kEnd = 500 * kStep;
  constexpr std::uint32_t kKept = 300 * kStep;
  ChunkedArray<std::uint64_t> array;
  const auto resident_pages = [&] {
    unsigned count = 0;
    for (std::uint32_t id = 0; id < kEnd; id += kStep) {
      unsigned char residency = 0;
      EXPECT_EQ(::mincore(&array[id], 1, &residency), 0);
      count += residency & 1U;
    }
    return count;
  };
  for (int round = 0; round < 2; ++round) {
    for (std::uint32_t id = 0; id < kEnd; id += kStep) array.extend_to(id) = id + 1;
    EXPECT_EQ(resident_pages(), 500);
    for (std::uint32_t id = 0; id < kEnd; id += kStep) {
      if (id != kKept) array.erase(id);
    }
    EXPECT_LE(resident_pages(), 34);
    for (std::uint32_t id = 0; id < kEnd; id += kStep)
      ASSERT_EQ(array[id], id == kKept ? id + 1 : 0);
  }
}

TEST(SlotHeap, AgreesWithASortedSet) {
  Random random(1);
  eviction::SlotHeap heap;
  std::set<std::pair<std::uint64_t, shm::Slot>> model;
  for (std::uint64_t step = 0; step < 20'000; ++step) {
    const auto slot = static_cast<shm::Slot>(1 + random.below(300));
    if (heap.contains(slot)) model.erase({heap.priority(slot), slot});
    if (random.one_in(3)) {
      heap.erase(slot);
    } else {
      heap.set_priority(slot, (random.below(1000) << 20U) + step);
      heap.insert(slot);
      model.emplace(heap.priority(slot), slot);
    }
    ASSERT_EQ(heap.size(), model.size());
    ASSERT_EQ(heap.top(), model.empty() ? shm::kNoSlot : model.begin()->second);
  }
}

}  // namespace
}  // namespace tiffin::test

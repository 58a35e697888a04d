// Tests how the arena is divided among NUMA nodes and faulted in, and where clients' values go.
#include "storage/memory/segments.h"

#include "fake_numa.h"
#include "storage/memory/arena.h"
#include "test_disk_node.h"

namespace tiffin::test {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

// The size of each node's segment. Also checks that the segments tile the arena.
std::map<NumaNodeId, std::uint64_t> segment_sizes(std::uint64_t arena_bytes,
                                                  memory::AvailableMemory nodes) {
  const FakeNuma numa(std::move(nodes));
  const SharedMemory arena = must(SharedMemory::create("test", arena_bytes, Access::kRead));
  std::map<NumaNodeId, std::uint64_t> sizes;
  std::uint64_t end = 0;
  for (const memory::Segment& segment :
       must(memory::place_segments({arena.mapping.data(), arena_bytes}, numa))) {
    EXPECT_EQ(segment.offset, end);
    EXPECT_EQ(segment.offset % kHugePageBytes, 0);
    sizes[segment.numa_node] = segment.size;
    end += segment.size;
  }
  EXPECT_EQ(end, arena_bytes);
  return sizes;
}

TEST(Segments, AreEqualUnlessANodeLacksTheMemory) {
  EXPECT_THAT(segment_sizes(8 * kGiB, {{0, 10 * kGiB}, {1, 50 * kGiB}}),
              ElementsAre(Pair(0, 4 * kGiB), Pair(1, 4 * kGiB)));
  // The small node keeps an eighth for the engines.
  EXPECT_THAT(segment_sizes(27 * kGiB, {{0, 50 * kGiB}, {2, 8 * kGiB}, {3, 20 * kGiB}}),
              ElementsAre(Pair(0, 10 * kGiB), Pair(2, 7 * kGiB), Pair(3, 10 * kGiB)));
  // An arena that needs all of the memory gets it.
  const auto tight = segment_sizes(16 * kGiB, {{0, 12 * kGiB}, {1, 4 * kGiB}});
  EXPECT_LE(tight.at(1), 4 * kGiB);
  EXPECT_LE(tight.at(0), (12 * kGiB) + kHugePageBytes);
  EXPECT_THAT(segment_sizes(kGiB, {{0, kMiB}, {1, 9 * kGiB}}), ElementsAre(Pair(1, kGiB)));
  EXPECT_THAT(segment_sizes(kGiB, {}), ElementsAre(Pair(kAnyNumaNode, kGiB)));
}

TEST(Segments, TileAnArenaOfAnySize) {
  const memory::AvailableMemory nodes{{0, kGiB}, {1, kGiB}};
  EXPECT_EQ(segment_sizes(4 * kKiB, nodes).size(), 1);
  EXPECT_EQ(segment_sizes(kHugePageBytes + 1, nodes).size(), 1);
  EXPECT_EQ(segment_sizes(kHugePageBytes + kGranuleBytes, nodes).size(), 2);
  EXPECT_EQ(segment_sizes((7 * kMiB) + 1, nodes).size(), 2);
  memory::AvailableMemory many;
  for (NumaNodeId node = 0; node < 100; ++node) many[node] = kGiB;
  EXPECT_EQ(segment_sizes(kGiB, many).size(), memory::kMaxSegments);
}

std::vector<unsigned> allowed_cpus() {
  cpu_set_t set;
  ::sched_getaffinity(0, sizeof set, &set);
  std::vector<unsigned> cpus;
  for (unsigned cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

TEST(Segments, AreFaultedInOnTheirOwnNodesAtLowPriority) {
  const std::vector<unsigned> cpus = allowed_cpus();
  FakeNuma numa({{0, kGiB}, {1, kGiB}, {2, kGiB}});
  numa.cpu_of_node = {{0, cpus.back()}, {1, cpus.front()}, {2, cpus.back()}};
  numa.full_node = 2;
  const auto arena = must(memory::Arena::create(24 * kMiB, {.numa = &numa}));
  std::memset(arena->data(), 'x', arena->size());
  ASSERT_TRUE(eventually([&] { return arena->prefaulted_bytes() == arena->size(); }));

  ASSERT_EQ(arena->segments().size(), 3);
  for (const memory::Segment& segment : arena->segments()) {
    EXPECT_EQ(numa.range_on(segment.numa_node).data(), arena->data() + segment.offset);
    EXPECT_EQ(numa.range_on(segment.numa_node).size(), segment.size);
    const FakeNuma::PrefaultThreads threads = numa.threads_on(segment.numa_node);
    EXPECT_THAT(threads.cpus, ElementsAre(numa.cpu_of_node[segment.numa_node]));
    EXPECT_THAT(threads.niceness, ElementsAre(::testing::Ge(10)));
  }
  EXPECT_EQ(arena->misplaced_bytes(), 8 * kMiB);
  EXPECT_TRUE(text_of({arena->data(), arena->size()}) == std::string(arena->size(), 'x'));
}

TEST(Segments, FallBackToOneWhenPlacementIsNotPermitted) {
  FakeNuma numa({{0, kGiB}, {1, kGiB}});
  numa.refused_node = 1;
  std::string log;
  const TestNode test_node({.memory_bytes = 8 * kMiB,
                            .log = [&](std::string_view line) { log += line; },
                            .numa_system = &numa});
  EXPECT_THAT(log, HasSubstr("not divided among NUMA nodes: mbind is not permitted"));
  EXPECT_TRUE(put(test_node.client, "all", pattern(8 * kMiB, 1)));
  EXPECT_EQ(test_node.stat("memory_segments"), 1);
  EXPECT_EQ(test_node.stat("numa_local_bytes") + test_node.stat("numa_remote_bytes"), 0);
  EXPECT_THAT(must(test_node.client.metrics()),
              HasSubstr("tiffin_segment_used_bytes{numa_node=\"any\"} 8388608"));
}

// Keeps the calling thread on one CPU, and so on one of the host's NUMA nodes.
class OnOneCpu {
 public:
  OnOneCpu() {
    ::sched_getaffinity(0, sizeof before_, &before_);
    unsigned cpu = 0;
    ::getcpu(&cpu, &numa_node_);
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    ::sched_setaffinity(0, sizeof one, &one);
  }
  OnOneCpu(const OnOneCpu&) = delete;
  OnOneCpu& operator=(const OnOneCpu&) = delete;
  ~OnOneCpu() { ::sched_setaffinity(0, sizeof before_, &before_); }

  NumaNodeId numa_node() const { return static_cast<NumaNodeId>(numa_node_); }

 private:
  cpu_set_t before_{};
  unsigned numa_node_ = 0;
};

TEST(Segments, PutsAndPromotionsUseTheClientsNumaNode) {
  const OnOneCpu here;
  // The other segment is the larger, so a value without a preference would go there.
  const FakeNuma numa({{here.numa_node(), 5 * kMiB}, {2000, kGiB}});
  TestDiskNode test_node(32 * kMiB);
  test_node.options.memory_bytes = 16 * kMiB;
  test_node.options.numa_system = &numa;
  test_node.restart();
  const auto used_here = [&](std::uint64_t bytes) {
    return HasSubstr(
        fmt::format("tiffin_segment_used_bytes{{numa_node=\"{}\"}} {}\n", here.numa_node(), bytes));
  };

  test_node.put_values(0, 6, kMiB);
  EXPECT_EQ(test_node->stat("numa_local_bytes"), 4 * kMiB);
  EXPECT_EQ(test_node->stat("numa_remote_bytes"), 2 * kMiB);
  EXPECT_THAT(must(test_node.client().metrics()), used_here(4 * kMiB));

  must(test_node.client().demote(Names{"0", "1", "2", "3", "4", "5"}));
  EXPECT_THAT(must(test_node.client().metrics()), used_here(0));
  must(test_node.client().prefetch(Names{"4", "5"}));
  ASSERT_TRUE(eventually([&] { return test_node->stat("promotions") == 2; }));
  EXPECT_THAT(must(test_node.client().metrics()), used_here(2 * kMiB));
  EXPECT_EQ(test_node.count_values(0, 6, kMiB), 6);
}

}  // namespace
}  // namespace tiffin::test

// Tests NUMA placement in a store with several segments, while it fills and once it is full.
#include "fake_numa.h"
#include "storage/store/store.h"
#include "support.h"

namespace tiffin::test {
namespace {

memory::AvailableMemory equal_nodes(NumaNodeId count) {
  memory::AvailableMemory nodes;
  for (NumaNodeId node = 0; node < count; ++node) nodes[node] = kGiB;
  return nodes;
}

// A Store on its own, without a server. Segment N is on NUMA node N.
class SegmentedStore {
 public:
  SegmentedStore(NumaNodeId nodes, std::uint64_t bytes,
                 const eviction::PolicyFactory& make_policy = eviction::make_lru_policy)
      : arena_(must(SharedMemory::create("test", bytes, Access::kRead))),
        segments_(must(
            memory::place_segments({arena_.mapping.data(), bytes}, FakeNuma(equal_nodes(nodes))))),
        store_({arena_.mapping.data(), bytes}, segments_, must(shm::Writer::create(1U << 16U, 0)),
               make_policy) {}

  store::Store* operator->() { return &store_; }
  std::uint64_t stat(const char* name) { return std::get<std::uint64_t>(store_.stats().at(name)); }

  // Returns the NUMA node on which the value starts. Throws if there is no space.
  NumaNodeId put(const std::string& key, std::uint64_t size, NumaNodeId preferred,
                 Pin pin = Pin::kNone, const std::string& parent = {}) {
    store::Store::EvictionGuard guard(store_);
    if (!parent.empty()) guard.add(kScope, parent);
    const store::Slot slot = store_.reserve(kScope, key, parent, size, preferred);
    if (slot == store::kNoSlot) throw std::runtime_error("no space for " + key);
    store_.commit({&slot, 1}, {.pin = {pin, Time::max()}});
    return node_of(key);
  }

  NumaNodeId node_of(const std::string& key) {
    const std::uint64_t offset = store_.offset_of(store_.objects().find(kScope, key));
    return std::ranges::find_if(segments_,
                                [&](const memory::Segment& segment) {
                                  return offset < segment.offset + segment.size;
                                })
        ->numa_node;
  }

  std::span<std::byte> bytes_of(const std::string& key) {
    return store_.objects().bytes_of(store_.objects().find(kScope, key));
  }

  static constexpr Scope kScope{"", KeyKind::kBlock};

 private:
  SharedMemory arena_;
  memory::Segments segments_;
  store::Store store_;
};

TEST(NumaPlacement, FallsBackToTheNearestSegmentAndEvictsNothingUntilAllAreFull) {
  SegmentedStore store(4, 8 * kMiB);
  std::string nodes;
  for (int number = 0; number < 8; ++number) {
    nodes += std::to_string(store.put(std::to_string(number), kMiB, 3));
  }
  EXPECT_EQ(nodes, "33221100");
  EXPECT_EQ(store.stat("evictions"), 0);
  EXPECT_EQ(store.stat("numa_local_bytes"), 2 * kMiB);
  EXPECT_EQ(store.stat("numa_remote_bytes"), 6 * kMiB);
}

TEST(NumaPlacement, AValueWithoutAUsablePreferenceGoesToTheEmptiestSegment) {
  SegmentedStore store(2, 8 * kMiB);
  store.put("a", kMiB, 0);
  EXPECT_EQ(store.put("b", 2 * kMiB, kAnyNumaNode), 1);
  EXPECT_EQ(store.put("c", kMiB, 77), 0);
  EXPECT_EQ(store.stat("numa_local_bytes"), kMiB);
  EXPECT_EQ(store.stat("numa_remote_bytes"), kMiB);
}

TEST(NumaPlacement, AValueLargerThanASegmentMovesSmallOnesAsideOnce) {
  SegmentedStore store(4, 8 * kMiB);
  for (NumaNodeId node = 0; node < 4; ++node) {
    const std::string key = std::to_string(node);
    store.put(key, 64, node, Pin::kHard);
    std::memcpy(store.bytes_of(key).data(), pattern(64, node).data(), 64);
  }
  store.put("large", 7 * kMiB, 1);
  std::ranges::fill(store.bytes_of("large"), std::byte{1});
  EXPECT_LE(store.stat("compacted_bytes"), 16 * 64);
  EXPECT_EQ(store.stat("evictions"), 0);

  store.put("all the rest", (8 * kMiB) - (4 * kGranuleBytes), 2);
  std::ranges::fill(store.bytes_of("all the rest"), std::byte{2});
  for (NumaNodeId node = 0; node < 4; ++node) {
    EXPECT_EQ(text_of(store.bytes_of(std::to_string(node))), pattern(64, node));
  }
}

// Fills node 1 with the oldest values and node 0 with newer ones, and makes the store evict once.
void fill_with_oldest_on_node_1(SegmentedStore& store, std::uint64_t size, Pin pin) {
  const std::uint64_t count = store->capacity() / size;
  for (std::uint64_t number = 0; number <= count; ++number) {
    store.put(std::to_string(number), size, number < count / 2 ? 1 : 0, pin);
  }
  ASSERT_EQ(store.stat("evictions"), 1);
}

TEST(NumaPlacement, EvictionForLocalityIsBoundedPerPutAndInTotal) {
  SegmentedStore store(2, 8 * kMiB);
  fill_with_oldest_on_node_1(store, 512, Pin::kNone);
  store.put("first", 512, 0);
  EXPECT_EQ(store.stat("evictions"), 1 + 64);
  for (int number = 0; number < 100; ++number) store.put("more" + std::to_string(number), 512, 0);
  EXPECT_EQ(store->free_bytes(), store->capacity() / 64);
  // A cluster must spill to other nodes before this eviction starts, or it would lose values.
  EXPECT_FALSE(store->has_free_bytes(512));
}

TEST(NumaPlacement, SoftPinsAreNotEvictedForLocality) {
  SegmentedStore store(2, 8 * kMiB);
  fill_with_oldest_on_node_1(store, 4 * kKiB, Pin::kSoft);
  ASSERT_EQ(store->remove(SegmentedStore::kScope, "5", false), store::RemoveResult::kRemoved);
  EXPECT_EQ(store.put("new", 4 * kKiB, 0), 1);
  EXPECT_EQ(store.stat("evictions"), 1);
}

struct ChatLoad {
  const char* name;
  NumaNodeId nodes;
  bool is_sharded;   // Each prompt has a chain on every node, as with tensor parallelism.
  bool mixes_sizes;  // Blocks are of eight sizes, by conversation.
  double least_local_share;
};

struct ChatResult {
  double hit_ratio = 0;
  double local_share = 0;
};

// Conversations that grow by turns, in a cache that holds several hundred of them. The first
// third of the requests fills the cache and is not measured.
ChatResult run_chats(const ChatLoad& load, NumaNodeId segments) {
  constexpr std::size_t kRequests = 4500;
  const NumaNodeId shards = load.is_sharded ? load.nodes : 1;
  SegmentedStore store(segments, 8 * kMiB, eviction::make_adaptive_policy);
  Random random(7);
  std::vector<std::size_t> lengths;
  double blocks = 0;
  double hits = 0;
  double stored_bytes = 0;
  double local_bytes = 0;
  for (std::size_t request = 0; request < kRequests; ++request) {
    if (lengths.empty() || random.one_in(2)) lengths.push_back(0);
    const std::size_t age =
        random.below(1 + random.below(std::min<std::size_t>(lengths.size(), 1500)));
    const std::size_t chat = lengths.back() == 0 ? lengths.size() - 1 : lengths.size() - 1 - age;
    lengths[chat] += 1 + random.below(16);
    const std::uint64_t size = (load.mixes_sizes ? (1 + (chat / 2 % 8)) * 256 : kKiB) / shards;
    const double weight = request >= kRequests / 3 ? 1 : 0;
    for (NumaNodeId shard = 0; shard < shards; ++shard) {
      const auto node = static_cast<NumaNodeId>((chat + shard) % load.nodes);
      std::string parent;
      for (std::size_t block = 0; block < lengths[chat]; ++block) {
        std::string key = std::to_string((((chat * shards) + shard) << 16U) + block);
        blocks += weight;
        if (store->touch(SegmentedStore::kScope, key)) {
          hits += weight;
        } else {
          const bool is_local = store.put(key, size, node, Pin::kNone, parent) == node;
          stored_bytes += weight * static_cast<double>(size);
          local_bytes += is_local ? weight * static_cast<double>(size) : 0;
        }
        parent = std::move(key);
      }
    }
    if (request + 1 == kRequests / 3) {
      EXPECT_GT(store.stat("evictions"), 0);
    }
  }
  return {hits / blocks, local_bytes / stored_bytes};
}

TEST(NumaPlacement, AFullCacheStaysMostlyLocalAndKeepsItsHits) {
  for (const ChatLoad& load : {ChatLoad{"2 nodes, sharded", 2, true, false, 0.99},
                               ChatLoad{"2 nodes, an engine on each", 2, false, false, 0.9},
                               ChatLoad{"2 nodes, mixed sizes", 2, false, true, 0.6},
                               ChatLoad{"4 nodes, an engine on each", 4, false, false, 0.7}}) {
    const ChatResult divided = run_chats(load, load.nodes);
    fmt::print("{}: {:.3f} local\n", load.name, divided.local_share);
    EXPECT_GT(divided.local_share, load.least_local_share) << load.name;
    // With mixed sizes, one segment spends too long on compaction for a quick test.
    if (load.mixes_sizes) continue;
    const ChatResult whole = run_chats(load, 1);
    fmt::print("  hit ratio {:.4f}, and {:.4f} with one segment\n", divided.hit_ratio,
               whole.hit_ratio);
    EXPECT_GT(divided.hit_ratio, 0.98 * whole.hit_ratio) << load.name;
  }
}

}  // namespace
}  // namespace tiffin::test

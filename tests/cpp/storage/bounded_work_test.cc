// Counts the work that the store does in one turn of the event loop, and in all.
#include <map>

#include "protocol/shm/reader.h"
#include "storage/store/store.h"
#include "support.h"

namespace tiffin::test {
namespace {

using store::kNoSlot;
using store::Slot;
using store::WorkBudget;

// A Store on its own, with one reader. Its puts check the work of each turn.
class SlicedStore : store::Watcher {
 public:
  static constexpr Scope kScope{};
  static constexpr std::uint32_t kSlots = 1U << 16U;
  static constexpr std::uint64_t kMaxMovedBytesPerTurn = 512 * kKiB;

  explicit SlicedStore(std::uint64_t bytes,
                       const eviction::PolicyFactory& make_policy = eviction::make_lru_policy)
      : arena_(must(SharedMemory::create("test", bytes, Access::kRead))),
        reader_(must(SharedMemory::create("test", shm::ReaderTable::file_size(kSlots),
                                          Access::kReadWrite))
                    .mapping,
                must(EventFd::create())),
        store_({arena_.mapping.data(), bytes}, memory::one_segment(bytes),
               must(shm::Writer::create(kSlots, 0)), make_policy) {
    store_.attach(reader_);
    store_.watch(*this);
  }

  store::Store* operator->() { return &store_; }
  std::uint64_t stat(const char* name) { return std::get<std::uint64_t>(store_.stats().at(name)); }
  Slot slot_of(const std::string& key) const { return store_.objects().find(kScope, key); }
  shm::ReaderTable& reader() { return reader_; }
  std::uint64_t removals() const { return removals_; }

  // One turn of a put.
  store::Reserved try_reserve(const std::string& key, std::uint64_t size) {
    const std::uint64_t removals_before = removals_;
    const std::uint64_t uses_before = uses_;
    WorkBudget budget;
    const store::Reserved reserved =
        store_.try_reserve(kScope, key, {}, size, kAnyNumaNode, budget);
    EXPECT_LE(removals_ - removals_before, WorkBudget::kSliceSteps + 1);
    // A victim that is skipped counts as used.
    EXPECT_LE(uses_ - uses_before, 2 * WorkBudget::kSliceSteps);
    if (budget.spent() > 8) {
      const std::uint64_t moved_before = std::exchange(moved_bytes_, stat("compacted_bytes"));
      EXPECT_LE(moved_bytes_ - moved_before, kMaxMovedBytesPerTurn);
    }
    return reserved;
  }

  // `between_turns` stands for the other clients.
  bool put(const std::string& key, std::uint64_t size, Pin pin = Pin::kNone,
           const std::function<void()>& between_turns = {}) {
    store::Reserved reserved = try_reserve(key, size);
    for (; reserved.is_pending; reserved = try_reserve(key, size)) {
      store_.maintain(Clock::now());
      if (between_turns) between_turns();
    }
    if (reserved.slot == kNoSlot) return false;
    const std::span<std::byte> bytes = store_.objects().bytes_of(reserved.slot);
    std::memcpy(bytes.data(), contents_of(key, size).data(), size);
    store_.commit({&reserved.slot, 1}, {.pin = {pin, Time::max()}});
    return true;
  }

  // Looks the key up as a client does. A value that is found stays referenced.
  shm::ProbeResult probe(const std::string& key, shm::FoundEntry& found) {
    const shm::Table& table = store_.index().table();
    const store::Namespaces& namespaces = store_.objects().namespaces();
    const shm::Domain domain = namespaces.domain(namespaces.find(""), kScope.kind);
    return shm::probe(table, domain, key, table.hash(domain, key), &reader_, found);
  }
  void read(const std::string& key) {
    shm::FoundEntry found;
    ASSERT_TRUE(probe(key, found) == shm::ProbeResult::kDone && found);
    reader_.report_hit(found.slot, found.hash, {});
    reader_.release(found.slot);
    store_.drain_access_log();
  }
  bool is_exact(const std::string& key, const shm::FoundEntry& found) const {
    return std::memcmp(arena_.mapping.data() + found.offset, contents_of(key, found.size).data(),
                       found.size) == 0;
  }
  bool is_exact(const std::string& key) const {
    const std::span<const std::byte> bytes = store_.objects().bytes_of(slot_of(key));
    return std::memcmp(bytes.data(), contents_of(key, bytes.size()).data(), bytes.size()) == 0;
  }

 private:
  static std::string_view contents_of(const std::string& key, std::uint64_t size) {
    static const std::string all = pattern(9 * kMiB, 0);
    return std::string_view(all).substr(std::hash<std::string>()(key) % kMiB, size);
  }
  void on_remove(Slot, store::Tier, store::RemovalReason, bool) override { ++removals_; }
  void on_use(Slot) override { ++uses_; }

  SharedMemory arena_;
  shm::ReaderTable reader_;
  store::Store store_;
  std::uint64_t removals_ = 0;
  std::uint64_t uses_ = 0;
  std::uint64_t moved_bytes_ = 0;
};

void fill_with(SlicedStore& store, std::uint64_t count, std::uint64_t size) {
  for (std::uint64_t number = 0; number < count; ++number)
    ASSERT_TRUE(store.put(std::to_string(number), size));
}

// Leaves hard pins of 1 MiB with 64 KiB between them, so that only slides can join the holes.
void scatter_pins(SlicedStore& store) {
  for (int number = 0; number < 4; ++number) {
    store.put("between" + std::to_string(number), 64 * kKiB);
    store.put(std::to_string(number), kMiB, Pin::kHard);
  }
}

TEST(BoundedWork, APutThatAViewBlocksEvictsNothing) {
  const TestNode test_node(8 * kMiB);
  for (std::uint64_t n = 0; n < 62; ++n) {
    put(test_node.client, std::to_string(n), pattern(128 * kKiB, n));
    if (n == 30) put(test_node.client, "viewed", pattern(64, 0));
  }
  std::optional<View> view = must(test_node.client.view("viewed"));
  const std::string large = pattern(5 * kMiB, 0);
  EXPECT_EQ(code_of(test_node.client.put("large", source_of(large), {.wait_for_room = false})),
            Code::kStoreFull);
  EXPECT_EQ(test_node.stat("objects"), 63);
  EXPECT_EQ(test_node.stat("compacted_bytes"), 0);
  view.reset();
  EXPECT_TRUE(put(test_node.client, "large", large, {.wait_for_room = false}));
  EXPECT_GE(test_node.stat("objects"), 20);
}

TEST(BoundedWork, APutThatALargePinAndAViewBlockEvictsNothing) {
  SlicedStore store(8 * kMiB);
  store.put("pin", 3 * kMiB, Pin::kHard);
  fill_with(store, 39, 128 * kKiB);
  ASSERT_TRUE(store.reader().add_reference(store.slot_of("20")));
  EXPECT_FALSE(store.put("large", 4 * kMiB));
  EXPECT_EQ(store.removals(), 0);
}

TEST(BoundedWork, ALargePutEvictsInSlicesAndSmallPutsDoNotStarveIt) {
  SlicedStore store(2 * kMiB);
  fill_with(store, 8192, 256);
  unsigned turns = 0;
  const auto put_small_values = [&] {
    ASSERT_LT(++turns, 200);
    for (int number = 0; number < 300; ++number)
      ASSERT_TRUE(store.put(fmt::format("{}-{}", turns, number), 256));
  };
  EXPECT_TRUE(store.put("large", 512 * kKiB, Pin::kNone, put_small_values));
  EXPECT_GE(turns, 2048 / WorkBudget::kSliceSteps - 1);
}

TEST(BoundedWork, MixedSizesMoveLittleAndStayExact) {
  SlicedStore store(16 * kMiB);
  Random random(3);
  std::vector<std::string> keys;
  std::vector<std::pair<std::string, shm::FoundEntry>> views;
  const auto other_client = [&] {
    const std::string& key = keys[keys.size() - 1 - random.below(std::min(keys.size(), 300UL))];
    shm::FoundEntry found;
    if (random.one_in(16)) store->remove(SlicedStore::kScope, key, true);
    if (store.probe(key, found) == shm::ProbeResult::kDone && found) views.emplace_back(key, found);
    if (views.size() < 3) return;
    ASSERT_TRUE(store.is_exact(views[0].first, views[0].second));
    store.reader().release(views[0].second.slot);
    views.erase(views.begin());
    store->drain_access_log();
  };
  for (int number = 0; number < 2500; ++number) {
    const std::uint64_t least = 64UL << random.below(14);
    keys.push_back(std::to_string(number));
    ASSERT_TRUE(store.put(keys.back(), least + random.below(least), Pin::kNone, other_client));
  }
  for (const std::string& key : keys)
    ASSERT_TRUE(store.slot_of(key) == kNoSlot || store.is_exact(key));
  EXPECT_GT(store.stat("compacted_bytes"), 0);
  EXPECT_LT(store.stat("compacted_bytes"), store.stat("put_bytes") / 2);
  EXPECT_GT(store.stat("memory_used_bytes"), 12 * kMiB);
}

// The blocks of two models, scaled down. As with canonical KV, the objects are allocated block by
// block and evicted head by head.
TEST(BoundedWork, TwoBlockSizesCostALittleMemoryInsteadOfManyMoves) {
  constexpr std::uint64_t kCapacity = 4 * kMiB;
  constexpr unsigned kHeads = 8;
  constexpr unsigned kObjects = 16 * kHeads;
  SlicedStore store(kCapacity);
  ASSERT_TRUE(store.put("pinned", 2048, Pin::kSoft));
  Random random(4);
  unsigned count = 0;
  // Returns the bytes moved for each byte stored.
  const auto put_prompts = [&](std::uint64_t one_size, std::uint64_t other_size) {
    const std::uint64_t moved = store.stat("compacted_bytes");
    const std::uint64_t stored = store.stat("put_bytes");
    for (int prompt = 0; prompt < 40; ++prompt, count += kObjects) {
      const std::uint64_t size = random.one_in(2) ? one_size : other_size;
      for (unsigned i = 0; i < kObjects; ++i)
        EXPECT_TRUE(store.put(std::to_string(count + i), size));
      for (unsigned head = 0; head < kHeads; ++head) {
        for (unsigned i = head; i < kObjects; i += kHeads) store.read(std::to_string(count + i));
      }
    }
    return static_cast<double>(store.stat("compacted_bytes") - moved) /
           static_cast<double>(store.stat("put_bytes") - stored);
  };
  put_prompts(2048, 5120);
  EXPECT_LT(put_prompts(2048, 5120), 0.1);
  EXPECT_GT(store.stat("memory_used_bytes"), kCapacity / 8 * 7);
  EXPECT_NE(store.slot_of("pinned"), kNoSlot);

  // The remaining moves close the gaps once there is only one size.
  for (int round = 0; round < 10; ++round) put_prompts(2048, 2048);
  EXPECT_GT(store.stat("memory_used_bytes"), kCapacity / 100 * 98);
}

TEST(BoundedWork, ReadersWaitForASlideAndTheNodeCompletesIt) {
  SlicedStore store(4 * (kMiB + (64 * kKiB)));
  scatter_pins(store);
  std::map<std::string, int> waits;
  const auto read_all = [&] {
    for (const std::string key : {"0", "1", "2", "3"}) {
      shm::FoundEntry found;
      if (store.probe(key, found) == shm::ProbeResult::kRetry) {
        ++waits[key];
        // This is how the node reads a value for the disk or the network.
        ASSERT_TRUE(key != "1" || store.is_exact(key));
        continue;
      }
      ASSERT_TRUE(store.is_exact(key, found));
      store.reader().release(found.slot);
    }
  };
  EXPECT_TRUE(store.put("joined", 256 * kKiB, Pin::kNone, read_all));
  EXPECT_GT(waits["0"], 1);
  EXPECT_EQ(waits["1"], 1);
  read_all();
}

TEST(BoundedWork, AnAbandonedPutLeavesNothingBehind) {
  for (const bool removes : {false, true}) {
    SlicedStore store(4 * (kMiB + (64 * kKiB)));
    scatter_pins(store);
    ASSERT_TRUE(store.try_reserve("joined", 256 * kKiB).is_pending);
    ASSERT_EQ(store->objects().moving(), store.slot_of("0"));
    if (removes) store->remove(SlicedStore::kScope, "0", false);
    for (int turns = 0; store->maintain(Clock::now()) != Time::max(); ++turns)
      ASSERT_LT(turns, 999);
    EXPECT_EQ(store.stat("memory_used_bytes"), (removes ? 3 : 4) * kMiB);
    EXPECT_TRUE(removes || store.is_exact("0"));
  }
}

TEST(BoundedWork, ALargeLeaseEndsAtOnceAndIsReleasedInSlices) {
  constexpr std::uint64_t kKeys = 4096;
  SlicedStore store(kKeys * 64);
  fill_with(store, kKeys, 64);
  const LeaseId id = store->leases().open({1, 1}, Time::max(), kKeys);
  for (std::uint64_t key = 0; key < kKeys; ++key)
    store->lease(id, SlicedStore::kScope, std::to_string(key));
  store->lease(store->leases().open({1, 2}, Time::max(), 1), SlicedStore::kScope, "4000");
  store->leases().end(id);
  store->maintain(Clock::now());
  EXPECT_EQ(store->objects().occupancy().unevictable_bytes, (kKeys - WorkBudget::kSliceSteps) * 64);
  EXPECT_EQ(store.stat("leased_keys"), 1);
  EXPECT_EQ(store->remove(SlicedStore::kScope, "4000", false), store::RemoveResult::kLeased);
  EXPECT_EQ(store->remove(SlicedStore::kScope, "4001", false), store::RemoveResult::kRemoved);
  EXPECT_TRUE(store.put("all the rest", (kKeys - 1) * 64));
}

// Readers hold all of the `count` values, and then release the newest.
void expect_held_victims_to_be_skipped(SlicedStore& store, std::uint64_t count) {
  for (std::uint64_t key = 0; key < count; ++key)
    ASSERT_TRUE(store.reader().add_reference(store.slot_of(std::to_string(key))));
  EXPECT_FALSE(store.put("new", 64));
  EXPECT_EQ(store.removals(), 0);
  const std::string released = std::to_string(count - 1);
  store.reader().release(store.slot_of(released));
  EXPECT_TRUE(store.put("new", 64));
  EXPECT_EQ(store.slot_of(released), kNoSlot);
  EXPECT_EQ(store.removals(), 1);
}

TEST(BoundedWork, AQuotaSkipsHeldVictimsInSlices) {
  constexpr std::uint64_t kCount = 4096;
  for (const auto make_policy : {eviction::make_lru_policy, eviction::make_adaptive_policy}) {
    SlicedStore store(kMiB, make_policy);
    store->limits().set_quotas({{"", kCount * 64}});
    fill_with(store, kCount, 64);
    expect_held_victims_to_be_skipped(store, kCount);
  }
}

TEST(BoundedWork, AFullIndexSkipsHeldVictimsInSlices) {
  constexpr std::uint64_t kCount = SlicedStore::kSlots - 3;
  for (const auto make_policy : {eviction::make_lru_policy, eviction::make_adaptive_policy}) {
    SlicedStore store(8 * kMiB, make_policy);
    fill_with(store, kCount, 64);
    expect_held_victims_to_be_skipped(store, kCount);
  }
}

TEST(BoundedWork, AnInvalidationIsReclaimedInSlices) {
  SlicedStore store(256 * kKiB);
  for (int number = 0; number < 4096; ++number) store.put(std::to_string(number), 64, Pin::kHard);
  store->invalidate({});
  store->maintain(Clock::now());
  EXPECT_LE(store.removals(), WorkBudget::kSliceSteps);
  EXPECT_TRUE(store.put("all", 256 * kKiB));
}

}  // namespace
}  // namespace tiffin::test

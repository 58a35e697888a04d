// Tests readers that race with the node's writes, eviction and compaction.
#include <atomic>

#include "protocol/shm/reader.h"
#include "protocol/shm/writer.h"
#include "support.h"

namespace tiffin::test {
namespace {

// Returns a value that can be verified on its own: its first eight bytes are the seed of the rest.
std::string verifiable_value(std::uint64_t value_seed) {
  std::string value = pattern(8 + (value_seed * 7919 % (24 * kKiB)), value_seed);
  std::memcpy(value.data(), &value_seed, sizeof value_seed);
  return value;
}

std::uint64_t value_seed_of(std::span<const std::byte> bytes) {
  std::uint64_t value_seed = 0;
  std::memcpy(&value_seed, bytes.data(), sizeof value_seed);
  return value_seed;
}

// Runs `read` repeatedly on two threads until `write` returns. `write` starts after both threads.
void race(const std::function<void()>& write, const std::function<void(Random&)>& read) {
  std::atomic<int> begun = 0;
  std::vector<std::jthread> readers;
  for (std::uint64_t seed = 0; seed < 2; ++seed) {
    readers.emplace_back([&, seed](const std::stop_token& stop) {
      Random random(seed);
      ++begun;
      while (!stop.stop_requested() && !::testing::Test::HasFailure()) read(random);
    });
  }
  ASSERT_TRUE(eventually([&] { return begun == 2; }));
  write();
}

void race_reads_with_overwrites(const TestNode& test_node) {
  const Client reader = test_node.connect();
  constexpr std::uint64_t kKeys = 32;
  std::atomic<std::uint64_t> hits = 0;
  race(
      [&] {
        Random random(9);
        for (std::uint64_t round = 0; round < 3000 || hits < 1000; ++round) {
          const std::uint64_t key = random.below(kKeys);
          put(test_node.client, std::to_string(key), verifiable_value((round * kKeys) + key),
              {.overwrite = true});
          if (random.one_in(8))
            must(test_node.client.remove(std::to_string(random.below(kKeys)), true));
        }
      },
      [&](Random& random) {
        const std::uint64_t key = random.below(kKeys);
        const std::optional<View> view = must(reader.view(std::to_string(key)));
        if (!view) return;
        ++hits;
        const std::uint64_t value_seed = value_seed_of(view->bytes());
        EXPECT_EQ(value_seed % kKeys, key);
        EXPECT_TRUE(text_of(view->bytes()) == verifiable_value(value_seed));
      });
  EXPECT_TRUE(eventually([&] { return test_node.stat("retired_bytes") == 0; }));
}

TEST(Races, AReadIsExactOrAMissUnderOverwritesEvictionAndCompaction) {
  const TestNode test_node(256 * kKiB);
  race_reads_with_overwrites(test_node);
  EXPECT_GT(test_node.stat("compacted_bytes"), 0);
}

TEST(Races, AReadIsExactOrAMissWhileValuesMoveBetweenTiers) {
  const TemporaryFolder folder;
  const TestNode test_node({.memory_bytes = 128 * kKiB, .disks = {{folder.path(), kMiB}}});
  race_reads_with_overwrites(test_node);
  EXPECT_GT(test_node.stat("promotions"), 100);
  EXPECT_EQ(test_node.stat("disk_errors"), 0);
}

TEST(Races, ABatchNeverSeesPartOfAnAtomicPut) {
  const TestNode test_node(16 * kMiB);
  const Client reader = test_node.connect();
  std::vector<std::string> keys;
  for (int n = 0; n < 200; ++n) keys.push_back(std::to_string(n));
  const Names names(keys.begin(), keys.end());
  race(
      [&] {
        for (int round = 0; round < 400; ++round) {
          PutBatch puts;
          for (const std::string& key : keys) puts.add(key, std::to_string(round));
          must(test_node.client.put_many(puts.items(), {.overwrite = true, .atomic = true}));
        }
      },
      [&](Random&) {
        std::set<std::string> rounds;
        for (const auto& view : must(reader.view_many(names))) {
          rounds.insert(view->has_value() ? text_of(view->value().bytes()) : "absent");
        }
        EXPECT_EQ(rounds.size(), 1);
      });
}

TEST(Races, AKeyThatStaysIsNeverMissedWhileTheIndexGrowsAndChurns) {
  shm::Writer writer = must(shm::Writer::create(1U << 18U, 1));
  const shm::Table& table = writer.table();
  const shm::Domain domain = shm::domain_of(1, KeyKind::kNamed);
  constexpr std::uint64_t kStable = 2000;
  const auto name = [](std::uint64_t n) { return std::to_string(n) + std::string(n % 90, '.'); };
  for (std::uint64_t n = 0; n < kStable; ++n) writer.link(writer.prepare(domain, name(n), n, 1));
  race(
      [&] {
        for (std::uint64_t n = kStable; n < 200'000; ++n) {
          writer.link(writer.prepare(domain, name(n), n, 1));
          if (n % 2 == 0) continue;
          const shm::Slot earlier = writer.find(domain, name(n - 1));
          writer.unlink(earlier);
          writer.recycle(earlier);
        }
      },
      [&](Random& random) {
        const std::uint64_t n = random.below(kStable);
        shm::FoundEntry found;
        if (shm::probe(table, domain, name(n), table.hash(domain, name(n)), nullptr, found) ==
            shm::ProbeResult::kDone) {
          EXPECT_TRUE(found && found.offset == n) << n;
        }
      });
  EXPECT_GT(table.header().bucket_count.get(), 100'000);
}

TEST(Races, ManyThreadsShareOneClient) {
  const TestNode test_node(16 * kMiB);
  std::vector<std::jthread> threads;
  for (std::uint64_t own = 0; own < 8; ++own) {
    threads.emplace_back([&, own] {
      for (std::uint64_t round = 0; round < 200; ++round) {
        const auto key = [&](std::uint64_t of) { return std::to_string((round * 8) + (of % 8)); };
        EXPECT_TRUE(put(test_node.client, key(own), pattern(1000, own)));
        must(test_node.client.wait(Names{key(own + 1)}));
        EXPECT_EQ(get(test_node.client, key(own + 1)), pattern(1000, (own + 1) % 8));
      }
    });
  }
}

}  // namespace
}  // namespace tiffin::test

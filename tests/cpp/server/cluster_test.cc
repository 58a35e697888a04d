// Tests key placement and the record table, and runs a whole cluster in one process for the
// sanitizers. The Python tests inject the faults.
#include <set>

#include "server/cluster/directory/record_table.h"
#include "test_cluster.h"

namespace tiffin::test {
namespace {

using cluster::Digest;
using cluster::Placement;

TEST(Placement, DependsOnlyOnTheCurrentMemberNames) {
  const Names before{"a", "b", "c", "d"};
  const Names now{"a", "c", "e", "f"};
  const Placement earlier(before);
  const Placement updated(now, &earlier);
  const Placement fresh(now);
  for (int key = 0; key < 2000; ++key) {
    const Digest digest = cluster::digest_of({}, std::to_string(key));
    ASSERT_EQ(updated.directory_nodes(digest), fresh.directory_nodes(digest));
    ASSERT_NE(fresh.directory_nodes(digest)[0], fresh.directory_nodes(digest)[1]);
  }
}

// All releases must pick the same directory nodes. The expected values follow from
// docs/reference/formats.md.
TEST(Placement, IsStableAcrossReleases) {
  const Placement placement(Names{"a", "b", "c", "d", "e"});
  EXPECT_EQ(placement.directory_nodes(cluster::digest_of({}, "key")),
            (Placement::DirectoryNodes{0, 4}));
  EXPECT_EQ(placement.directory_nodes(cluster::digest_of({"space", KeyKind::kBlock}, "key")),
            (Placement::DirectoryNodes{4, 2}));
}

TEST(RecordTable, AgreesWithASetThroughCollisionsAndWrapping) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    Random random(seed);
    cluster::RecordTable table;
    std::set<std::pair<std::uint64_t, std::uint64_t>> expected;
    for (int step = 0; step < 1000; ++step) {
      const Digest digest{0, ~random.below(40) * 3};
      const std::uint64_t replica_node = 1 + random.below(3);
      std::size_t seen = 0;
      table.filter(digest,
                   [&](const auto& record) { return ++seen, record.replica_node == replica_node; });
      ASSERT_EQ(seen,
                std::ranges::count(expected, digest.low, [](auto pair) { return pair.first; }))
          << seed;
      if (expected.erase({digest.low, replica_node}) == 0) {
        table.insert({{replica_node}, digest});
        expected.emplace(digest.low, replica_node);
      }
      if (random.one_in(100)) {
        table.filter_shard(0,
                           [&](const auto& record) { return record.replica_node == replica_node; });
        std::erase_if(expected, [&](auto pair) { return pair.second == replica_node; });
      }
      ASSERT_EQ(table.size(), expected.size()) << seed;
    }
  }
}

// Each thread writes only its own keys, through any node, so it can predict every read.
void write_and_check(const std::vector<Client>& clients, std::uint64_t seed) {
  Random random(seed);
  std::map<std::string, std::string> expected;
  const auto any = [&]() -> const Client& { return clients[random.below(clients.size())]; };
  for (std::uint64_t step = 0; step < 250; ++step) {
    const std::string key = fmt::format("{}-{}", seed, random.below(8));
    const std::string value = pattern(1 + random.below(300 * kKiB), (seed * 1000) + step);
    const bool had = expected.contains(key);
    const PutOptions options{
        .pin = Pin::kHard, .overwrite = random.one_in(2), .replicas = 1U + random.one_in(2)};
    if (random.one_in(5)) {
      ASSERT_EQ(must(any().remove(key, true)), expected.erase(key) > 0) << seed;
    } else if (random.one_in(4)) {
      ASSERT_EQ(must(any().lease(Names{key}, 10s)).held()[0], had) << seed;
    } else if (random.one_in(4)) {
      put(any().with_kind(KeyKind::kBlock), key + std::to_string(step), value);
    } else {
      ASSERT_EQ(put(any(), key, value, options), options.overwrite || !had) << seed;
      if (options.overwrite || !had) expected[key] = value;
      must(any().wait(Names{key}));
    }
    const std::optional<std::string> read = get(any(), key);
    ASSERT_TRUE(expected.contains(key) ? read == expected[key] : !read) << seed << " " << step;
  }
}

TEST(Cluster, AFragmentedNodeSpillsWhatItWouldEvictToAvoidMoves) {
  TestCluster test_cluster(1, 96 * kMiB);
  const TestNode& writer = test_cluster.add({.memory_bytes = 4 * kMiB});
  Random random(1);
  std::vector<std::string> keys;
  for (int number = 0; number < 1500; ++number) {
    put(writer.client, keys.emplace_back(std::to_string(number)),
        std::string((random.one_in(2) ? 16 : 40) * kKiB, 'v'));
    get(writer.client, keys[keys.size() - 1 - random.below(std::min(keys.size(), 100UL))]);
  }
  EXPECT_GT(writer.stat("compacted_bytes"), 0);
  // A few are evicted to avoid a slide. The writer alone has room for a tenth.
  const auto is_stored = [&](const std::string& key) { return must(writer.client.exists(key)); };
  EXPECT_GT(std::ranges::count_if(keys, is_stored), 1000);
}

TEST(Cluster, StaysExactWhileNodesSpillJoinAndDrain) {
  TestCluster test_cluster(2, 6 * kMiB);
  const TemporaryFolder folder;
  test_cluster.add({.memory_bytes = 4 * kMiB, .disks = {{folder.path(), 32 * kMiB}}});
  std::vector<Client> clients;
  for (const TestNode& node : test_cluster.nodes) {
    clients.push_back(node.client);
    clients.push_back(must(Client::connect(node.node.network_address(), {.timeout = 60s})));
  }
  {
    std::vector<std::jthread> writers;
    for (std::uint64_t seed = 0; seed < 4; ++seed)
      writers.emplace_back(write_and_check, clients, seed);
    EXPECT_TRUE(eventually([&] { return test_cluster.total("puts") > 100; }));
    test_cluster.add({.memory_bytes = 6 * kMiB});
    must(clients[0].drain());
  }
  EXPECT_TRUE(eventually([&] { return must(clients[0].drain()).objects_left == 0; }));
  must(clients[1].invalidate());
  for (const char* name : {"memory_used_bytes", "leases", "waiting_calls", "cluster_records"}) {
    EXPECT_TRUE(eventually([&] { return test_cluster.total(name) == 0; })) << name;
  }
}

}  // namespace
}  // namespace tiffin::test

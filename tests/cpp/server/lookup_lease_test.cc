// Tests lookup leases, which protect keys for callers that take no explicit lease, and the
// reporting of replica locations.
#include "test_cluster.h"

namespace tiffin::test {
namespace {

NodeOptions with_lookup_lease(std::chrono::milliseconds time) {
  return {.memory_bytes = kMiB, .lookup_lease = time, .network = {.listen = "127.0.0.1:0"}};
}

std::vector<CopyInfo> replicas_of(const Client& client, std::string_view key) {
  return must(must(client.locate_many({&key, 1}))[0]);
}

void expect_lookups_to_lease(const Client& writer, const Client& reader) {
  for (const char* key : {"read", "found", "located", "untouched"}) put(writer, key, "value");
  EXPECT_EQ(get(reader, "read"), "value");
  EXPECT_TRUE(must(reader.exists("found")));
  EXPECT_EQ(replicas_of(reader, "located").size(), 1);
  EXPECT_EQ(code_of(writer.remove("read")), Code::kLeased);
  EXPECT_EQ(code_of(reader.remove("found")), Code::kLeased);
  EXPECT_TRUE(must(writer.remove("located")));
  EXPECT_TRUE(must(writer.remove("untouched")));

  put(writer, "read", "other", {.overwrite = true});
  EXPECT_EQ(code_of(writer.remove("read")), Code::kLeased);
  for (const char* key : {"read", "found"}) {
    EXPECT_TRUE(must(writer.remove(key, true)));
    put(writer, key, "again");
    EXPECT_TRUE(must(writer.remove(key))) << "the lease went with the key";
  }
}

TEST(LookupLease, FollowsEachKindOfLookupByEachKindOfClient) {
  const TestNode test_node(with_lookup_lease(1h));
  expect_lookups_to_lease(test_node.client, test_node.connect());
  expect_lookups_to_lease(
      test_node.client, must(Client::connect(test_node.node.network_address(), {.timeout = 60s})));
  TestCluster cluster(0, 0);
  cluster.add(with_lookup_lease(1h));
  cluster.add(with_lookup_lease(1h));
  expect_lookups_to_lease(cluster.nodes[0].client, cluster.nodes[1].client);
}

TEST(LookupLease, OutlastsAFullStore) {
  TestNode test_node(with_lookup_lease(1h));
  for (const char* key : {"found", "untouched"}) put(test_node.client, key, "value");
  EXPECT_TRUE(must(test_node.client.exists("found")));
  test_node.churn();
  EXPECT_EQ(replicas_of(test_node.client, "found").size(), 1);
  EXPECT_EQ(replicas_of(test_node.client, "untouched").size(), 0);
  const std::string all = pattern(kMiB, 0);
  EXPECT_EQ(code_of(test_node.client.put("all", source_of(all), {.wait_for_room = false})),
            Code::kStoreFull);
  EXPECT_EQ(get(test_node.client, "found"), "value");
}

// The node learns of a local hit only later, when it drains the client's access log.
TEST(LookupLease, StartsAtTheTimeOfTheLookup) {
  TestNode test_node(with_lookup_lease(100ms));
  for (const char* key : {"removed", "evicted"}) put(test_node.client, key, "value");
  EXPECT_TRUE(must(test_node.client.exists("removed")) && must(test_node.client.exists("evicted")));
  std::this_thread::sleep_for(150ms);
  EXPECT_TRUE(must(test_node.client.remove("removed")));
  test_node.churn();
  EXPECT_EQ(replicas_of(test_node.client, "evicted").size(), 0);
}

TEST(LookupLease, RejectsATooLongDuration) {
  EXPECT_THAT(message_of(Node::start(with_lookup_lease(9000h))), HasSubstr("give 0 to 8760 hours"));
}

TEST(GetDiskExtents, ReportsEveryReplicaWithItsPin) {
  TestCluster cluster(3, kMiB);
  const Client& writer = cluster.nodes[0].client;
  put(writer, "key", "value", {.pin = Pin::kHard, .replicas = 2});
  const std::vector<CopyInfo> replicas = replicas_of(cluster.nodes[2].client, "key");
  ASSERT_EQ(replicas.size(), 2);
  for (const TestNode& node : cluster.nodes) {
    const auto is_on_node = [&](const CopyInfo& replica) {
      return "tcp://" + replica.node == node.node.network_address() && replica.size == 5 &&
             replica.pin == Pin::kHard && replica.in_memory;
    };
    const std::uint64_t size = must(must(node.client.size_many_here(Names{"key"}))[0]);
    EXPECT_EQ(std::ranges::count_if(replicas, is_on_node), size / 5);
  }
  EXPECT_EQ(code_of(must(writer.locate_many(Names{""}))[0]), Code::kInvalidArgument);
}

TEST(GetDiskExtents, AMissIsFinalOnlyWhileTheNodeIsAlone) {
  TestCluster cluster(1, kMiB);
  const Client& first = cluster.nodes[0].client;
  EXPECT_FALSE(must(first.exists("key")));
  put(cluster.add({.memory_bytes = kMiB}).client, "key", "value");
  EXPECT_EQ(get(first, "key"), "value");
}

}  // namespace
}  // namespace tiffin::test

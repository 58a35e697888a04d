// Tests lookup leases, which protect keys for callers that take no explicit lease, and the
// reporting of replica locations.
#include "cluster_rig.h"

namespace tiffin::test {
namespace {

NodeOptions leasing_for(std::chrono::milliseconds time) {
  return {.memory_bytes = kMiB, .lookup_lease = time, .network = {.listen = "127.0.0.1:0"}};
}

std::vector<CopyInfo> copies_of(const Client& client, std::string_view key) {
  return must(must(client.locate_many({&key, 1}))[0]);
}

void expect_lookups_to_lease(const Client& writer, const Client& reader) {
  for (const char* key : {"read", "found", "located", "untouched"}) put(writer, key, "value");
  EXPECT_EQ(get(reader, "read"), "value");
  EXPECT_TRUE(must(reader.exists("found")));
  EXPECT_EQ(copies_of(reader, "located").size(), 1);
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
  const Rig rig(leasing_for(1h));
  expect_lookups_to_lease(rig.client, rig.connect());
  expect_lookups_to_lease(rig.client,
                          must(Client::connect(rig.node.network_address(), {.timeout = 60s})));
  ClusterRig cluster(0, 0);
  cluster.add(leasing_for(1h));
  cluster.add(leasing_for(1h));
  expect_lookups_to_lease(cluster.nodes[0].client, cluster.nodes[1].client);
}

TEST(LookupLease, OutlastsAFullStore) {
  Rig rig(leasing_for(1h));
  for (const char* key : {"found", "untouched"}) put(rig.client, key, "value");
  EXPECT_TRUE(must(rig.client.exists("found")));
  rig.churn();
  EXPECT_EQ(copies_of(rig.client, "found").size(), 1);
  EXPECT_EQ(copies_of(rig.client, "untouched").size(), 0);
  const std::string all = pattern(kMiB, 0);
  EXPECT_EQ(code_of(rig.client.put("all", source_of(all), {.wait_for_room = false})),
            Code::kStoreFull);
  EXPECT_EQ(get(rig.client, "found"), "value");
}

// The node learns of a local hit only later, when it drains the client's access log.
TEST(LookupLease, StartsAtTheTimeOfTheLookup) {
  Rig rig(leasing_for(100ms));
  for (const char* key : {"removed", "evicted"}) put(rig.client, key, "value");
  EXPECT_TRUE(must(rig.client.exists("removed")) && must(rig.client.exists("evicted")));
  std::this_thread::sleep_for(150ms);
  EXPECT_TRUE(must(rig.client.remove("removed")));
  rig.churn();
  EXPECT_EQ(copies_of(rig.client, "evicted").size(), 0);
}

TEST(LookupLease, RejectsATooLongDuration) {
  EXPECT_THAT(message_of(Node::start(leasing_for(9000h))), HasSubstr("give 0 to 8760 hours"));
}

TEST(Locate, ReportsEveryReplicaWithItsPin) {
  ClusterRig cluster(3, kMiB);
  const Client& writer = cluster.nodes[0].client;
  put(writer, "key", "value", {.pin = Pin::kHard, .replicas = 2});
  const std::vector<CopyInfo> copies = copies_of(cluster.nodes[2].client, "key");
  ASSERT_EQ(copies.size(), 2);
  for (const Rig& node : cluster.nodes) {
    const auto is_there = [&](const CopyInfo& copy) {
      return "tcp://" + copy.node == node.node.network_address() && copy.size == 5 &&
             copy.pin == Pin::kHard && copy.in_memory;
    };
    const std::uint64_t size = must(must(node.client.size_many_here(Names{"key"}))[0]);
    EXPECT_EQ(std::ranges::count_if(copies, is_there), size / 5);
  }
  EXPECT_EQ(code_of(must(writer.locate_many(Names{""}))[0]), Code::kInvalidArgument);
}

TEST(Locate, AMissIsFinalOnlyWhileTheNodeIsAlone) {
  ClusterRig cluster(1, kMiB);
  const Client& first = cluster.nodes[0].client;
  EXPECT_FALSE(must(first.exists("key")));
  put(cluster.add({.memory_bytes = kMiB}).client, "key", "value");
  EXPECT_EQ(get(first, "key"), "value");
}

}  // namespace
}  // namespace tiffin::test

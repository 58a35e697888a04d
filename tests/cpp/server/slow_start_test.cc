// Tests what a cluster member serves while it scans its drives.
#include "slow_scan.h"
#include "test_cluster.h"

namespace tiffin::test {
namespace {

Client blocks_of(const Client& client, std::string_view name) {
  return must(client.in_namespace(name)).with_kind(KeyKind::kBlock);
}

struct OtherMember {
  Etcd etcd;
  // A node records no invalidation for an offline one during its first fifth of the liveness.
  NetworkOptions network{.etcd = {.urls = {etcd.url()}}, .liveness = 15s};
  TestNode other_node{{.memory_bytes = kMiB, .network = network}};
  const Client& other = other_node.client;
};

// OtherMember comes first, so that etcd outlives the node under test.
class SlowMember : protected OtherMember, public SlowScan {};

TEST_F(SlowMember, ServesTheBlocksOfNamespacesThatWereNotInvalidated) {
  test_node.options.network = network;
  test_node.restart();
  put(test_node.client(), "named", "value", {.pin = Pin::kHard});
  for (const char* const name : {"kept", "before"})
    put(blocks_of(test_node.client(), name), "old", "o");
  test_node.stop();
  EXPECT_TRUE(eventually([&] { return stat(other, "cluster_nodes") == 1; }));
  must(blocks_of(other, "before").invalidate({.timeout = 60s}));
  ASSERT_THAT(start_stalled(), HasSubstr("KV blocks are served"));

  const Client client = connect();
  EXPECT_EQ(std::get<std::string>(must(client.stats()).at("cluster_health")), "joining");
  const Client kept = blocks_of(client, "kept");
  EXPECT_EQ(get(kept, "old"), std::nullopt);
  for (const char* const name : {"kept", "during"}) {
    put(blocks_of(client, name), "new", "n");
    EXPECT_EQ(get(blocks_of(client, name), "new"), "n");
  }
  std::optional<Lease> lease = must(kept.lease(Names{"new"}, 60s));
  EXPECT_TRUE(lease->held()[0]);
  must(blocks_of(other, "during").invalidate({.timeout = 60s}));
  for (const char* const name : {"before", "during"})
    EXPECT_EQ(code_of(blocks_of(client, name).exists("new", {.timeout = 200ms})), Code::kTimeout);
  {
    const std::jthread calls[] = {
        std::jthread([&] { EXPECT_EQ(get(blocks_of(client, "before"), "old"), std::nullopt); }),
        std::jthread([&] { EXPECT_EQ(get(blocks_of(client, "during"), "new"), std::nullopt); }),
        std::jthread([&] { EXPECT_EQ(get(client, "named"), "value"); }),
        std::jthread([&] { EXPECT_TRUE(put(kept, "twice", "t", {.replicas = 2})); }),
        std::jthread([&] {
          for (int i = 0; i < 200; ++i) put(kept, std::to_string(i), "v");
        })};
    EXPECT_TRUE(eventually([&] { return stat(client, "waiting_calls") == 2; }));
    disk.stall_scans(false);
  }
  const Node node = must(starting.get());

  for (const std::string key : {"old", "new", "twice"})
    EXPECT_EQ(get(blocks_of(other, "kept"), key), key.substr(0, 1));
  for (int i = 0; i < 200; ++i) EXPECT_EQ(get(blocks_of(other, "kept"), std::to_string(i)), "v");
  EXPECT_EQ(stat(client, "leased_keys"), 1);
  lease.reset();
  EXPECT_TRUE(eventually([&] { return stat(client, "leased_keys") == 0; }));
}

TEST_F(SlowMember, ServesNothingFromDrivesThatAreNewToTheCluster) {
  put(blocks_of(test_node.client(), "kept"), "old", "o");
  test_node.options.network = network;
  EXPECT_THAT(start_stalled(), HasSubstr("clients must wait"));
  EXPECT_EQ(code_of(Client::connect(socket, {.timeout = 20ms})), Code::kTimeout);
  disk.stall_scans(false);
  const Node node = must(starting.get());
  EXPECT_EQ(get(blocks_of(other, "kept"), "old"), "o");
}

}  // namespace
}  // namespace tiffin::test

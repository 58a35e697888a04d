// Tests what a node serves while it scans its drives.
#include "slow_scan.h"
#include "storage/disk/sort_by_number.h"

namespace tiffin::test {
namespace {

TEST_F(SlowScan, BlocksAreServedAndEveryOtherCallWaits) {
  test_node.put_values(0, 32, kValue, Pin::kHard);
  put(must(test_node.client().in_namespace("invalidated")), "key", "value");
  must(test_node.client()
           .with_kind(KeyKind::kBlock)
           .put_many(PutBatch().add("root", "r").add("leaf", "l", "root").items()));
  ASSERT_THAT(start_stalled(), HasSubstr("KV blocks are served"));
  EXPECT_TRUE(eventually([&] { return disk.waiting_scans() == 2; }));

  const Client client = connect();
  const Client blocks = client.with_kind(KeyKind::kBlock);
  EXPECT_EQ(stat(client, "disk_restoring"), 1);
  EXPECT_EQ(get(blocks, "leaf"), std::nullopt);
  must(blocks.put_many(PutBatch().add("root", "r").add("new", "n", "root").items()));
  EXPECT_EQ(get(blocks, "new"), "n");
  const std::string other = "other";
  EXPECT_EQ(code_of(client.exists("0", {.timeout = 20ms})), Code::kTimeout);
  EXPECT_EQ(code_of(client.put("abandoned", source_of(other), {}, {.timeout = 20ms})),
            Code::kTimeout);
  {
    const std::jthread calls[] = {
        std::jthread([&] { EXPECT_EQ(get(client, "0"), pattern(kValue, 0)); }),
        std::jthread([&] { EXPECT_FALSE(put(client, "1", other)); }),
        std::jthread([&] { EXPECT_TRUE(must(client.remove("2"))); }),
        std::jthread([&] { put(client, "3", other, {.overwrite = true}); }),
        std::jthread([&] { must(must(client.in_namespace("invalidated")).invalidate()); })};
    EXPECT_TRUE(eventually([&] { return stat(client, "waiting_calls") == 4; }));
    disk.stall_scans(false);
  }
  must(must(starting.get()).stop());

  test_node.restart();
  EXPECT_EQ(test_node->stat("objects"), 31 + 3);
  EXPECT_EQ(test_node.count_values(0, 3, kValue), 2);
  EXPECT_EQ(get(test_node.client(), "3"), other);
  for (const std::string key : {"root", "leaf", "new"})
    EXPECT_EQ(get(test_node.client().with_kind(KeyKind::kBlock), key), key.substr(0, 1));
}

TEST_F(SlowScan, NothingIsServedIfABlockHasAHardPin) {
  const Client blocks = test_node.client().with_kind(KeyKind::kBlock);
  put(blocks, "block", "value");
  must(blocks.flush());
  must(blocks.pin_many(Names{"block"}, Pin::kHard));
  EXPECT_THAT(start_stalled(), HasSubstr("clients must wait"));
  EXPECT_EQ(code_of(Client::connect(socket, {.timeout = 20ms})), Code::kTimeout);
  disk.stall_scans(false);
  const Node node = must(starting.get());
  EXPECT_EQ(get(connect().with_kind(KeyKind::kBlock), "block"), "value");
}

TEST(SortByNumber, AgreesWithAStableSort) {
  using Item = std::pair<std::uint64_t, int>;
  Random random(1);
  for (const unsigned shift : {0U, 12U, 50U}) {
    std::vector<Item> items(5000);
    int position = 0;
    for (Item& item : items) item = {random.below(10'000) << shift, position++};
    std::vector<Item> expected = items;
    std::ranges::sort(expected);
    disk::sort_by_number(items, &Item::first);
    EXPECT_EQ(items, expected);
  }
}

}  // namespace
}  // namespace tiffin::test

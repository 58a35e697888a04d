// Tests batches that are large enough to be put in several windows.
#include "support.h"

namespace tiffin::test {
namespace {

PutBatch numbered_batch(std::size_t count, std::size_t value_bytes, bool is_chain = false) {
  PutBatch batch;
  for (std::size_t n = 0; n < count; ++n) {
    batch.add(std::to_string(n), pattern(value_bytes, n),
              is_chain && n > 0 ? std::to_string(n - 1) : "");
  }
  return batch;
}

TEST(PipelinedPut, GivesEachItemItsOwnResultOnAnyNumberOfThreads) {
  for (const unsigned threads : {1U, 4U}) {
    const TestNode test_node(32 * kMiB);
    const Client client = must(Client::connect(test_node.node.address(), {60s, threads}));
    put(client, "700", "earlier");
    PutBatch batch = numbered_batch(1200, 4 * kKiB);
    batch.add("", "invalid").add("3", "repeated");
    const auto results = must(client.put_many(batch.items()));
    for (std::size_t n = 0; n < 1200; ++n) {
      ASSERT_EQ(must(results[n]), n != 700);
      ASSERT_EQ(get(client, std::to_string(n)), n != 700 ? pattern(4 * kKiB, n) : "earlier");
    }
    EXPECT_EQ(code_of(results[1200]), Code::kInvalidArgument);
    EXPECT_FALSE(must(results[1201]));
    EXPECT_EQ(test_node.stat("reserved_bytes"), 0);
  }
}

TEST(PipelinedPut, TheLastOverwriteOfAKeyWins) {
  const TestNode test_node;
  PutBatch batch;
  for (std::size_t n = 0; n < 1000; ++n) batch.add(std::to_string(n % 7), std::to_string(n));
  must(test_node.client.put_many(batch.items(), {.overwrite = true}));
  for (std::size_t n = 993; n < 1000; ++n)
    EXPECT_EQ(get(test_node.client, std::to_string(n % 7)), std::to_string(n));
}

TEST(PipelinedPut, AChainThatStopsFittingKeepsItsStart) {
  const TestNode test_node;
  put(test_node.client, "pin", pattern(kMiB - (400 * 128), 0), {.pin = Pin::kHard});
  const Client blocks = test_node.client.with_kind(KeyKind::kBlock);
  PutBatch batch = numbered_batch(1000, 128, true);
  const auto results = must(blocks.put_many(batch.items(), {.wait_for_room = false}));
  for (std::size_t n = 0; n < 1000; ++n) {
    ASSERT_EQ(code_of(results[n]), n < 400 ? std::nullopt : std::optional(Code::kStoreFull)) << n;
    ASSERT_EQ(must(blocks.exists(std::to_string(n))), n < 400);
  }
  EXPECT_EQ(test_node.stat("reserved_bytes"), 0);
}

TEST(PipelinedPut, ABatchLargerThanTheFreeSpaceEvictsItsOwnStart) {
  const TestNode test_node;
  put(test_node.client, "pin", pattern(kMiB - (100 * 128), 0), {.pin = Pin::kHard});
  PutBatch batch = numbered_batch(1000, 128);
  for (const Result<bool>& result : must(test_node.client.put_many(batch.items())))
    ASSERT_TRUE(must(result));
  EXPECT_EQ(get(test_node.client, "999"), pattern(128, 999));
  EXPECT_EQ(test_node.stat("objects"), 101);
}

}  // namespace
}  // namespace tiffin::test

// Tests batches that are large enough to be put, read or served in several parts.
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
  put(test_node.client, "pin", pattern(kMiB - (400UL * 128), 0), {.pin = Pin::kHard});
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
  put(test_node.client, "pin", pattern(kMiB - (100UL * 128), 0), {.pin = Pin::kHard});
  PutBatch batch = numbered_batch(1000, 128);
  for (const Result<bool>& result : must(test_node.client.put_many(batch.items())))
    ASSERT_TRUE(must(result));
  EXPECT_EQ(get(test_node.client, "999"), pattern(128, 999));
  EXPECT_EQ(test_node.stat("objects"), 101);
}

// Owns the keys and buffers of a get of the keys 0 to `count` - 1.
struct NumberedGets {
  NumberedGets(std::size_t count, std::size_t bytes) : buffers(count, std::string(bytes, '-')) {
    keys.reserve(count);
    targets.reserve(count);
    for (std::string& buffer : buffers) {
      keys.push_back(std::to_string(keys.size()));
      targets.push_back(target_of(buffer));
      items.push_back({keys.back(), {&targets.back(), 1}});
    }
  }

  std::vector<std::string> buffers;
  std::vector<std::string> keys;
  std::vector<Target> targets;
  std::vector<GetItem> items;
};

TEST(PipelinedGet, ReadsEachKeyOnceWhereverTheFirstMissIs) {
  for (const std::size_t missing : {0UL, 300UL, 600UL}) {
    const TestNode test_node(4 * kMiB);
    must(test_node.client.put_many(numbered_batch(600, 4 * kKiB).items()));
    must(test_node.client.remove(std::to_string(missing)));
    const NumberedGets gets(600, 4 * kKiB);
    const auto lengths = must(test_node.client.get_many_into(gets.items));
    ASSERT_EQ(lengths.size(), 600);
    for (std::size_t n = 0; n < 600; ++n) {
      ASSERT_EQ(must(lengths[n]).value_or(0), n != missing ? 4 * kKiB : 0);
      ASSERT_EQ(gets.buffers[n], n != missing ? pattern(4 * kKiB, n) : std::string(4 * kKiB, '-'));
    }
    EXPECT_EQ(test_node.stat("hits"), missing < 600 ? 599 : 600);
    must(test_node.client.invalidate());
    EXPECT_TRUE(eventually([&] { return test_node.stat("memory_used_bytes") == 0; }));
  }
}

TEST(PipelinedGet, SeesAllOfAnAtomicPutOrNone) {
  const TestNode test_node;
  // It has its own mapping, since ThreadSanitizer cannot see the node order accesses to a shared
  // one.
  const Client writing_client = test_node.connect();
  const auto put_all = [&](std::uint64_t round) {
    PutBatch batch;
    for (std::size_t n = 0; n < 600; ++n) batch.add(std::to_string(n), pattern(8, round));
    must(writing_client.put_many(batch.items(), {.overwrite = true, .atomic = true}));
  };
  put_all(0);
  std::atomic<bool> is_done = false;
  const std::jthread writer([&] {
    for (std::uint64_t round = 1; round < 100; ++round) put_all(round);
    is_done = true;
  });
  for (const NumberedGets gets(600, 8); !is_done;) {
    must(test_node.client.get_many_into(gets.items));
    ASSERT_EQ(gets.buffers.front(), gets.buffers.back());
  }
}

TEST(LargeRequests, TakeEffectInOrderThoughServedInParts) {
  constexpr std::size_t kKeys = 4096;
  const TestNode test_node;
  const Client& client = test_node.client;
  must(client.put_many(numbered_batch(kKeys, 128).items()));
  const NumberedGets gets(kKeys, 128);
  const Names keys(gets.keys.begin(), gets.keys.end());
  const Lease lease = must(client.lease(keys, 60s));
  EXPECT_EQ(test_node.stat("leased_keys"), kKeys);
  // The read ends the lease on its keys with a message that has no reply.
  must(client.get_many_into(std::span(gets.items).subspan(1), lease.id()));
  const auto removed = must(client.remove_many(keys));
  EXPECT_EQ(code_of(removed[0]), Code::kLeased);
  for (std::size_t n = 1; n < kKeys; ++n) ASSERT_TRUE(must(removed[n]));
}

}  // namespace
}  // namespace tiffin::test

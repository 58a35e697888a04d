// Tests the block manager's reuse, eviction, forks, events and offloading with worked examples.
#include "test_disk_node.h"
#include "toy_engine.h"

namespace tiffin::test {
namespace {

using kv::kNoPage;
using ::testing::ElementsAre;

constexpr std::uint64_t kToyPageBytes = 32;

const std::vector<kv::Group>& full() {
  static const std::vector groups{toy_group(Attention::kFull)};
  return groups;
}

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// This example comes from TensorRT-LLM.
TEST(BlockManager, ReusesWholeBlocksAndTakesOverAPartialOne) {
  ToyEngine engine(full(), {8 * kToyPageBytes});
  SequenceId id = engine.add(count_from(0, 9));
  engine.compute_all(id);
  engine.grow(id, {9});
  engine.compute_all(id);
  EXPECT_EQ(engine.info(id).reused_tokens, 0);
  EXPECT_THAT(engine.table(id), ElementsAre(0, 1, 2));
  engine.free(id);

  id = engine.add(count_from(0, 9));
  EXPECT_EQ(engine.info(id).reused_tokens, 8);
  EXPECT_THAT(engine.table(id), ElementsAre(0, 1, 3));
  engine.compute_all(id);
  engine.free(id);

  id = engine.add(count_from(0, 10));
  EXPECT_EQ(engine.info(id).reused_tokens, 9);
  EXPECT_THAT(engine.table(id), ElementsAre(0, 1, 2));
  engine.compute_all(id);
  EXPECT_EQ(engine.manager.stats().copied_pages, 0);
}

TEST(BlockManager, CopiesTheStartOfAWholeBlockAndKeepsThatBlock) {
  ToyEngine engine(full(), {8 * kToyPageBytes});
  engine.serve(count_from(0, 9));
  EXPECT_EQ(engine.serve(joined(count_from(0, 6), {50, 51})), 6);
  EXPECT_EQ(engine.manager.stats().copied_pages, 1);
  EXPECT_EQ(engine.serve(count_from(0, 9)), 8);
}

TEST(BlockManager, PartialReuseStopsAtMediaAndAtOtherContexts) {
  ToyEngine engine(full(), {16 * kToyPageBytes});
  const auto with = [](const char* image) {
    return kv::Request{.context = {.media = {{image, 6, 2}}}};
  };
  engine.serve(count_from(0, 12), with("cat"));
  EXPECT_EQ(engine.serve(count_from(0, 12), with("dog")), 6);
  EXPECT_EQ(engine.serve(count_from(0, 12)), 6);
  EXPECT_EQ(engine.serve(count_from(0, 12), with("cat")), 11);
  EXPECT_EQ(engine.serve(count_from(0, 12), {.context = {.salt = "other"}}), 0);
  EXPECT_EQ(engine.serve(count_from(0, 12), {.max_reused_tokens = 5}), 5);
}

TEST(BlockManager, AWindowsDemandStopsGrowingAndItsOldBlocksStayReusable) {
  ToyEngine engine({toy_group(Attention::kSliding, 9)}, {8 * kToyPageBytes});
  const Tokens prompt = count_from(0, 20);
  EXPECT_THAT(must(engine.manager.demand({prompt, 1'000'000})), ElementsAre(3));
  const SequenceId id = engine.add(prompt);
  EXPECT_EQ(engine.manager.available_tokens(), 3 * 4);
  engine.compute_all(id);
  EXPECT_THAT(engine.table(id), ElementsAre(kNoPage, kNoPage, kNoPage, 3, 4));
  EXPECT_EQ(engine.manager.available_tokens(), 6 * 4);
  EXPECT_EQ(engine.serve(count_from(0, 9)), 8);
  EXPECT_EQ(engine.serve(count_from(100, 500)), 0);
}

TEST(BlockManager, RecurrentStateIsReusedWhereAStepEnded) {
  ToyEngine engine({toy_group(Attention::kFull), toy_group(Attention::kRecurrent, 0, 8)},
                   {4096, 64});
  const SequenceId id = engine.add(count_from(0, 30));
  EXPECT_EQ(engine.info(id).stop, 24);
  engine.compute_all(id);
  EXPECT_THAT(message_of(engine.manager.rewind(id, 1)), HasSubstr("rewind before advancing"));
  EXPECT_EQ(engine.serve(count_from(0, 30)), 24);
  EXPECT_EQ(engine.serve(count_from(0, 24)), 0);
  EXPECT_EQ(engine.serve(count_from(0, 24)), 16);
}

TEST(BlockManager, RejectedDraftsAreNeverReusedAndFreeTheirPages) {
  ToyEngine engine(full(), {.memory_bytes = 8 * kToyPageBytes, .draft_tokens = 5});
  const SequenceId id = engine.add(count_from(0, 3));
  engine.compute_all(id);
  ASSERT_TRUE(engine.grow(id, count_from(3, 6), 1));
  EXPECT_EQ(engine.info(id).stop, 9);
  engine.forward(id);
  engine.rewind(id, 5);
  must(engine.manager.advance(id));
  EXPECT_THAT(engine.manager.free_pages(), ElementsAre(7));
  engine.free(id);
  EXPECT_EQ(engine.serve(count_from(0, 10)), 4);
}

TEST(BlockManager, AForkSharesPagesUntilOneIsWritten) {
  ToyEngine engine(full(), {8 * kToyPageBytes});
  const SequenceId parent = engine.add(count_from(0, 6));
  EXPECT_THAT(message_of(engine.manager.fork(parent)), HasSubstr("advance it before"));
  engine.compute_all(parent);
  const SequenceId child = engine.fork(parent);
  EXPECT_THAT(engine.manager.free_pages(), ElementsAre(6));
  engine.grow(child, {50});
  engine.grow(parent, {60});
  EXPECT_THAT(engine.table(child), ElementsAre(0, 2));
  EXPECT_THAT(engine.table(parent), ElementsAre(0, 1));
  engine.compute_all(child);
  engine.compute_all(parent);
}

TEST(BlockManager, EvictsLowPriorityLeavesFirstAndPrioritiesExpire) {
  std::chrono::steady_clock::time_point now;
  ToyEngine engine(full(), {6 * kToyPageBytes},
                   {.partial_reuse = false, .now = [&] { return now; }});
  const auto cached = [&](kv::Token first) {
    const SequenceId id = engine.add(count_from(first, 9));
    const std::uint64_t reused = engine.info(id).reused_tokens;
    engine.free(id);
    return reused;
  };
  // The first block has a low priority, but it is kept because the second block depends on it.
  engine.serve(count_from(0, 8), {.retention = {{0, 0, 4}, {80, 4, 8, 10s}}});
  engine.serve(count_from(100, 8));
  engine.serve(count_from(200, 12));
  EXPECT_EQ(cached(0), 8);
  EXPECT_EQ(cached(100), 0);
  now += 9s;
  engine.serve(count_from(300, 16));
  EXPECT_EQ(cached(0), 8);
  now += 1s;
  engine.serve(count_from(400, 16));
  engine.serve(count_from(500, 16));
  EXPECT_EQ(cached(0), 0);
}

TEST(BlockManager, EventsCarryTheStoresKeysAndShowAGap) {
  ToyEngine engine(full(), {2 * kToyPageBytes}, {.max_events = 3});
  const auto keys = must(kv::Prompt::create(engine.pools.layout(), count_from(0, 8))).keys(0, 0);
  engine.serve(count_from(0, 8), {.retention = {{70}}});
  std::vector<kv::BlockEvent> events = engine.manager.take_events();
  ASSERT_EQ(events.size(), 2);
  EXPECT_EQ(events[0].parent, std::nullopt);
  EXPECT_EQ(std::tie(events[1].key, events[1].parent, events[1].tokens, events[1].priority),
            std::tuple(keys[1], keys[0], count_from(4, 4), 70));
  engine.serve(count_from(100, 8));
  events = engine.manager.take_events();
  ASSERT_EQ(events.size(), 3);
  EXPECT_EQ(std::tie(events[0].number, events[0].kind, events[0].key),
            std::tuple(3, kv::BlockEvent::Kind::kRemoved, keys[0]));
}

TEST(BlockManager, EvictedBlocksComeBackFromTheStore) {
  const TestNode test_node;
  ToyEngine engine(full(), {8 * kToyPageBytes}, {.store_timeout = 60s}, test_node.client);
  engine.serve(count_from(0, 21));
  engine.serve(count_from(100, 21), {.retention = {{34}}});
  engine.serve(count_from(200, 32));
  EXPECT_EQ(engine.manager.stats().offloaded_blocks, 5);
  EXPECT_EQ(engine.serve(count_from(0, 21)), 20);
  EXPECT_EQ(engine.manager.stats().loaded_tokens, 20);
  EXPECT_EQ(engine.serve(count_from(100, 21)), 0);
  EXPECT_TRUE(eventually([&] { return test_node.stat("leases") == 0; }));
}

TEST(BlockManager, AHitCombinesBlocksFromAPoolAndFromTheStore) {
  const TestNode test_node;
  ToyEngine engine({toy_group(Attention::kFull), toy_group(Attention::kSliding, 5)},
                   {.memory_bytes = 40 * kToyPageBytes, .max_tokens = 64, .shares = {0.1, 0.9}},
                   {.store_timeout = 60s}, test_node.client);
  engine.serve(count_from(0, 41));
  engine.serve(count_from(100, 41));
  EXPECT_EQ(engine.serve(count_from(0, 41)), 40);
  EXPECT_EQ(test_node.stat("hits"), 1);
}

TEST(BlockManager, FreeingALoadingSequenceLeaksNoPageOrLease) {
  const TestNode test_node;
  ToyEngine engine(full(), {8 * kToyPageBytes}, {.store_timeout = 60s}, test_node.client);
  engine.serve(count_from(0, 29));
  for (kv::Token round = 1; round < 50; ++round) {
    engine.serve(count_from(100 * round, 32));
    engine.free(engine.add(count_from(0, 29)));
    ASSERT_THAT(engine.manager.free_pages(), ElementsAre(8));
  }
  EXPECT_EQ(engine.serve(count_from(0, 29)), 28);
  EXPECT_TRUE(eventually([&] { return test_node.stat("leases") == 0; }));
}

TEST(BlockManager, ALoadThatFailsFallsBackToWhatThePoolHas) {
  TestDiskNode test_node(16 * kMiB);
  ToyEngine engine(full(), {8 * kToyPageBytes}, {.store_timeout = 60s}, test_node.client());
  engine.serve(count_from(0, 29));
  engine.serve(count_from(100, 20));
  const auto keys = must(kv::Prompt::create(engine.pools.layout(), count_from(0, 29))).keys(0, 0);
  const Names last{{keys[6].data(), keys[6].size()}};
  ASSERT_TRUE(must(must(test_node.client().with_kind(KeyKind::kBlock).demote(last))[0]));
  std::filesystem::resize_file(test_node.file("payloads"), 0);
  EXPECT_EQ(engine.serve(count_from(0, 29)), 24);
  EXPECT_EQ(engine.manager.stats().loaded_tokens, 12);
}

TEST(BlockManager, AnUnavailableStoreOnlyReducesReuse) {
  const TestNode test_node;
  ToyEngine engine(full(), {8 * kToyPageBytes}, {.store_timeout = 60s}, test_node.client);
  engine.serve(count_from(0, 29));
  engine.serve(count_from(100, 32));
  test_node.client.close();
  EXPECT_EQ(engine.serve(count_from(0, 29)), 0);
  EXPECT_EQ(engine.serve(count_from(0, 29)), 28);
  EXPECT_GE(engine.manager.stats().store_errors, 1);
}

TEST(BlockManager, BadCallsNameTheirCauseAndChangeNothing) {
  ToyEngine engine(full(), {4 * kToyPageBytes});
  kv::BlockManager& manager = engine.manager;
  const SequenceId id = engine.add(count_from(0, 9));
  const Tokens other = count_from(100, 5);
  EXPECT_THAT(message_of(manager.add({})), HasSubstr("prompt is empty"));
  EXPECT_THAT(message_of(manager.add({other, 12})), HasSubstr("hold sequences of 16"));
  EXPECT_THAT(message_of(manager.add({other})), HasSubstr("1 free pages and 2 are needed"));
  EXPECT_THAT(message_of(manager.add({.prompt = other, .retention = {{101}}})),
              HasSubstr("priority 101"));
  EXPECT_THAT(message_of(manager.grow(id, count_from(0, 8))), HasSubstr("the limit is 16"));
  EXPECT_THAT(message_of(manager.rewind(id, 9)), HasSubstr("keep one"));
  EXPECT_THAT(message_of(manager.page_table(id, 1)), HasSubstr("no group 1"));
  EXPECT_THAT(message_of(manager.attach(engine.memory.pages())), HasSubstr("attach once"));
  EXPECT_THAT(manager.free_pages(), ElementsAre(1));
  engine.compute_all(id);
  engine.free(id);
  EXPECT_THAT(message_of(manager.free(id)), HasSubstr("it was freed"));
}

}  // namespace
}  // namespace tiffin::test

// Tests eviction, block chains and compaction through a client of a small node.
#include "support.h"

namespace tiffin::test {
namespace {

constexpr std::size_t kQuarter = 256 * kKiB;

std::string present(const Client& client, std::string_view letters) {
  std::string found;
  for (const char letter : letters) {
    if (must(client.exists({&letter, 1}))) found += letter;
  }
  return found;
}

void put_each(const Client& client, std::string_view letters, const PutOptions& options = {}) {
  for (const char letter : letters)
    put(client, {&letter, 1}, std::string(kQuarter, letter), options);
}

// The parent of each digit's block is the block of the previous digit.
std::vector<Result<bool>> put_chain(const Client& blocks, std::string_view letters) {
  PutBatch puts;
  for (const char letter : letters) {
    puts.add({letter}, std::string(kQuarter, letter),
             letter == '1' ? "" : std::string{static_cast<char>(letter - 1)});
  }
  return must(blocks.put_many(puts.items(), {.wait_for_room = false}));
}

TEST(Eviction, EvictsTheLeastRecentlyReadAndCountsIt) {
  const TestNode test_node;
  put_each(test_node.client, "abcd");
  const Client reader = test_node.connect();
  get(reader, "a");
  put_each(test_node.client, "ef");
  EXPECT_EQ(present(test_node.client, "abcdef"), "adef");
  EXPECT_EQ(test_node.stat("evictions"), 2);
  EXPECT_EQ(test_node.stat("evicted_bytes"), 2 * kQuarter);
}

TEST(Eviction, SkipsObjectsThatAreBeingRead) {
  const TestNode test_node;
  put_each(test_node.client, "a");
  const std::optional<View> view = must(test_node.client.view("a"));
  put_each(test_node.client, "bcdefghi");
  EXPECT_EQ(present(test_node.client, "abcdefghi"), "aghi");
}

TEST(Eviction, EvictsSoftPinsLastAndHardPinsNever) {
  const TestNode test_node;
  put_each(test_node.client, "H", {.pin = Pin::kHard});
  put_each(test_node.client, "ST", {.pin = Pin::kSoft});
  put_each(test_node.client, "abc");
  EXPECT_EQ(present(test_node.client, "HSTabc"), "HSTc");
  put_each(test_node.client, "IJ", {.pin = Pin::kHard});
  EXPECT_EQ(present(test_node.client, "HIJSTc"), "HIJT");

  must(test_node.client.pin_many(Names{"H"}, Pin::kNone));
  put_each(test_node.client, "d");
  EXPECT_EQ(present(test_node.client, "HIJTd"), "IJTd");
}

TEST(Eviction, ASoftPinExpires) {
  const TestNode test_node;
  put_each(test_node.client, "S", {.pin = Pin::kSoft, .soft_pin_ttl = 10ms});
  EXPECT_TRUE(eventually([&] { return test_node.stat("soft_pinned_objects") == 0; }));
  put_each(test_node.client, "abcd");
  EXPECT_EQ(present(test_node.client, "Sabcd"), "abcd");
}

TEST(Eviction, AFullStoreWaitsThenFailsAndLosesNothing) {
  const TestNode test_node;
  put_each(test_node.client, "HIJ", {.pin = Pin::kHard});
  put_each(test_node.client, "a");
  const std::string half(2 * kQuarter, 'x');
  const auto result = test_node.client.put("half", source_of(half), {}, {.timeout = 500ms});
  EXPECT_EQ(code_of(result), Code::kStoreFull);
  EXPECT_EQ(present(test_node.client, "HIJa"), "HIJa");
  EXPECT_EQ(test_node.stat("waiting_calls"), 0);
}

TEST(Eviction, AWaitingPutResumesWhenAViewCloses) {
  const TestNode test_node;
  put(test_node.client, "old", pattern(kMiB, 0));
  std::optional<View> view = must(test_node.client.view("old"));
  const Client writer = test_node.connect();
  std::jthread waiting([&] { EXPECT_TRUE(put(writer, "new", "v")); });
  ASSERT_TRUE(eventually([&] { return test_node.stat("waiting_calls") == 1; }));
  view.reset();  // Only the reader's eventfd notification wakes the node.
}

TEST(Eviction, BoundsTheNumberOfObjectsAndOfKeyBytes) {
  const TestNode test_node(kMiB, 100);
  for (const std::size_t key_bytes : {8UL, 1000UL}) {
    for (int n = 0; n < 500; ++n) {
      const std::string key = std::to_string(n) + std::string(key_bytes, '.');
      ASSERT_TRUE(put(test_node.client, key, std::to_string(n)));
      ASSERT_EQ(get(test_node.client, key), std::to_string(n));
    }
    EXPECT_LE(test_node.stat("objects"), 100);
  }
}

TEST(Chains, AreAlwaysEvictedFromTheEnd) {
  const TestNode test_node;
  const Client blocks = test_node.client.with_kind(KeyKind::kBlock);
  put_chain(blocks, "1234");
  put_each(test_node.client, "ab");
  EXPECT_EQ(present(blocks, "1234"), "12");
  put_chain(blocks, "1234");
  EXPECT_EQ(present(blocks, "1234"), "1234");
  put_each(test_node.client, "cd");
  EXPECT_EQ(present(blocks, "1234"), "12");
}

TEST(Chains, AreLinkedInWhateverOrderTheirBlocksArrive) {
  const TestNode test_node;
  const Client blocks = test_node.client.with_kind(KeyKind::kBlock);
  for (const char* block : {"3", "1", "4", "2"}) put_chain(blocks, block);
  must(blocks.remove_many(Names{"2"}, true));
  put_chain(blocks, "2");
  get(blocks, "4");
  for (const char* left : {"123", "12", "1", ""}) {
    put(test_node.client, std::string("pinned") + left, std::string(kQuarter, 'x'),
        {.pin = Pin::kHard});
    EXPECT_EQ(present(blocks, "1234"), left);
  }
}

TEST(Chains, LongerThanTheStoreKeepTheirStart) {
  const TestNode test_node;
  const Client blocks = test_node.client.with_kind(KeyKind::kBlock);
  const auto results = put_chain(blocks, "1234567");
  EXPECT_EQ(code_of(results[4]), Code::kStoreFull);
  EXPECT_EQ(present(blocks, "1234567"), "1234");
}

TEST(Chains, InACycleCanStillBeEvicted) {
  const TestNode test_node;
  const Client blocks = test_node.client.with_kind(KeyKind::kBlock);
  must(
      blocks.put_many(PutBatch().add("a", "v", "c").add("b", "v", "a").add("c", "v", "b").items()));
  EXPECT_TRUE(put(test_node.client, "everything", pattern(kMiB, 0), {.wait_for_room = false}));
  must(test_node.client.remove("everything"));
  EXPECT_EQ(test_node.stat("namespaces"), 0);
}

TEST(Compaction, FitsALargeValueBetweenScatteredPins) {
  const TestNode test_node;
  for (std::uint64_t n = 0; n < 256; ++n) {
    put(test_node.client, std::to_string(n), pattern(4 * kKiB, n),
        {.pin = n % 2 == 0 ? Pin::kHard : Pin::kNone});
  }
  EXPECT_TRUE(put(test_node.client, "half", pattern(512 * kKiB, 1), {.wait_for_room = false}));
  EXPECT_EQ(get(test_node.client, "half"), pattern(512 * kKiB, 1));
  for (std::uint64_t n = 0; n < 256; n += 2) {
    ASSERT_EQ(get(test_node.client, std::to_string(n)), pattern(4 * kKiB, n));
  }
}

TEST(Compaction, SlidesObjectsThatFitNoHole) {
  const TestNode test_node;
  for (std::uint64_t n = 0; n < 16; ++n) {
    put(test_node.client, std::to_string(n), pattern(60 * kKiB, n), {.pin = Pin::kHard});
    put(test_node.client, "gap" + std::to_string(n), pattern(4 * kKiB, n));
  }
  EXPECT_TRUE(put(test_node.client, "rest", pattern(64 * kKiB, 1), {.wait_for_room = false}));
  for (std::uint64_t n = 0; n < 16; ++n) {
    ASSERT_EQ(get(test_node.client, std::to_string(n)), pattern(60 * kKiB, n));
  }
}

TEST(Compaction, EvictsLittleWhenColdObjectsAreScattered) {
  const TestNode test_node(4 * kMiB);
  for (std::uint64_t n = 0; n < 1024; ++n)
    put(test_node.client, std::to_string(n), pattern(4 * kKiB, n));
  for (std::uint64_t n = 0; n < 1024; n += 2) get(test_node.client, std::to_string(n));
  put(test_node.client, "large", pattern(kQuarter, 0));
  EXPECT_LE(test_node.stat("evicted_bytes"), 2 * kQuarter);
  for (std::uint64_t n = 0; n < 1024; n += 2) {
    ASSERT_EQ(get(test_node.client, std::to_string(n)), pattern(4 * kKiB, n));
  }
}

TEST(Compaction, NeverMovesWhatIsBeingRead) {
  const TestNode test_node;
  put_each(test_node.client, "abcd");
  const std::optional<View> view = must(test_node.client.view("b"));
  const std::string most(3 * kQuarter, 'x');
  EXPECT_EQ(code_of(test_node.client.put("most", source_of(most), {.wait_for_room = false})),
            Code::kStoreFull);
  EXPECT_TRUE(text_of(view.value().bytes()) == std::string(kQuarter, 'b'));
}

}  // namespace
}  // namespace tiffin::test

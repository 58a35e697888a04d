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
  Puts puts;
  for (const char letter : letters) {
    puts.add({letter}, std::string(kQuarter, letter),
             letter == '1' ? "" : std::string{static_cast<char>(letter - 1)});
  }
  return must(blocks.put_many(puts.items(), {.wait_for_room = false}));
}

TEST(Eviction, EvictsTheLeastRecentlyReadAndCountsIt) {
  const Rig rig;
  put_each(rig.client, "abcd");
  const Client reader = rig.connect();
  get(reader, "a");
  put_each(rig.client, "ef");
  EXPECT_EQ(present(rig.client, "abcdef"), "adef");
  EXPECT_EQ(rig.stat("evictions"), 2);
  EXPECT_EQ(rig.stat("evicted_bytes"), 2 * kQuarter);
}

TEST(Eviction, SkipsObjectsThatAreBeingRead) {
  const Rig rig;
  put_each(rig.client, "a");
  const std::optional<View> view = must(rig.client.view("a"));
  put_each(rig.client, "bcdefghi");
  EXPECT_EQ(present(rig.client, "abcdefghi"), "aghi");
}

TEST(Eviction, EvictsSoftPinsLastAndHardPinsNever) {
  const Rig rig;
  put_each(rig.client, "H", {.pin = Pin::kHard});
  put_each(rig.client, "ST", {.pin = Pin::kSoft});
  put_each(rig.client, "abc");
  EXPECT_EQ(present(rig.client, "HSTabc"), "HSTc");
  put_each(rig.client, "IJ", {.pin = Pin::kHard});
  EXPECT_EQ(present(rig.client, "HIJSTc"), "HIJT");

  must(rig.client.pin_many(Names{"H"}, Pin::kNone));
  put_each(rig.client, "d");
  EXPECT_EQ(present(rig.client, "HIJTd"), "IJTd");
}

TEST(Eviction, ASoftPinExpires) {
  const Rig rig;
  put_each(rig.client, "S", {.pin = Pin::kSoft, .soft_pin_ttl = 10ms});
  EXPECT_TRUE(eventually([&] { return rig.stat("soft_pinned_objects") == 0; }));
  put_each(rig.client, "abcd");
  EXPECT_EQ(present(rig.client, "Sabcd"), "abcd");
}

TEST(Eviction, AFullStoreWaitsThenFailsAndLosesNothing) {
  const Rig rig;
  put_each(rig.client, "HIJ", {.pin = Pin::kHard});
  put_each(rig.client, "a");
  const std::string half(2 * kQuarter, 'x');
  const auto result = rig.client.put("half", source_of(half), {}, {.timeout = 500ms});
  EXPECT_EQ(code_of(result), Code::kStoreFull);
  EXPECT_EQ(present(rig.client, "HIJa"), "HIJa");
  EXPECT_EQ(rig.stat("waiting_calls"), 0);
}

TEST(Eviction, AWaitingPutResumesWhenAViewCloses) {
  const Rig rig;
  put(rig.client, "old", pattern(kMiB, 0));
  std::optional<View> view = must(rig.client.view("old"));
  const Client writer = rig.connect();
  std::jthread waiting([&] { EXPECT_TRUE(put(writer, "new", "v")); });
  ASSERT_TRUE(eventually([&] { return rig.stat("waiting_calls") == 1; }));
  view.reset();  // Only the reader's eventfd notification wakes the node.
}

TEST(Eviction, BoundsTheNumberOfObjectsAndOfKeyBytes) {
  const Rig rig(kMiB, 100);
  for (const std::size_t key_bytes : {8UL, 1000UL}) {
    for (int n = 0; n < 500; ++n) {
      const std::string key = std::to_string(n) + std::string(key_bytes, '.');
      ASSERT_TRUE(put(rig.client, key, std::to_string(n)));
      ASSERT_EQ(get(rig.client, key), std::to_string(n));
    }
    EXPECT_LE(rig.stat("objects"), 100);
  }
}

TEST(Chains, AreAlwaysEvictedFromTheEnd) {
  const Rig rig;
  const Client blocks = rig.client.with_kind(KeyKind::kBlock);
  put_chain(blocks, "1234");
  put_each(rig.client, "ab");
  EXPECT_EQ(present(blocks, "1234"), "12");
  put_chain(blocks, "1234");
  EXPECT_EQ(present(blocks, "1234"), "1234");
  put_each(rig.client, "cd");
  EXPECT_EQ(present(blocks, "1234"), "12");
}

TEST(Chains, AreLinkedInWhateverOrderTheirBlocksArrive) {
  const Rig rig;
  const Client blocks = rig.client.with_kind(KeyKind::kBlock);
  for (const char* block : {"3", "1", "4", "2"}) put_chain(blocks, block);
  must(blocks.remove_many(Names{"2"}, true));
  put_chain(blocks, "2");
  get(blocks, "4");
  for (const char* left : {"123", "12", "1", ""}) {
    put(rig.client, std::string("pinned") + left, std::string(kQuarter, 'x'), {.pin = Pin::kHard});
    EXPECT_EQ(present(blocks, "1234"), left);
  }
}

TEST(Chains, LongerThanTheStoreKeepTheirStart) {
  const Rig rig;
  const Client blocks = rig.client.with_kind(KeyKind::kBlock);
  const auto results = put_chain(blocks, "1234567");
  EXPECT_EQ(code_of(results[4]), Code::kStoreFull);
  EXPECT_EQ(present(blocks, "1234567"), "1234");
}

TEST(Chains, InACycleCanStillBeEvicted) {
  const Rig rig;
  const Client blocks = rig.client.with_kind(KeyKind::kBlock);
  must(blocks.put_many(Puts().add("a", "v", "c").add("b", "v", "a").add("c", "v", "b").items()));
  EXPECT_TRUE(put(rig.client, "everything", pattern(kMiB, 0), {.wait_for_room = false}));
  must(rig.client.remove("everything"));
  EXPECT_EQ(rig.stat("namespaces"), 0);
}

TEST(Compaction, FitsALargeValueBetweenScatteredPins) {
  const Rig rig;
  for (std::uint64_t n = 0; n < 256; ++n) {
    put(rig.client, std::to_string(n), pattern(4 * kKiB, n),
        {.pin = n % 2 == 0 ? Pin::kHard : Pin::kNone});
  }
  EXPECT_TRUE(put(rig.client, "half", pattern(512 * kKiB, 1), {.wait_for_room = false}));
  EXPECT_EQ(get(rig.client, "half"), pattern(512 * kKiB, 1));
  for (std::uint64_t n = 0; n < 256; n += 2) {
    ASSERT_EQ(get(rig.client, std::to_string(n)), pattern(4 * kKiB, n));
  }
}

TEST(Compaction, SlidesObjectsThatFitNoHole) {
  const Rig rig;
  for (std::uint64_t n = 0; n < 16; ++n) {
    put(rig.client, std::to_string(n), pattern(60 * kKiB, n), {.pin = Pin::kHard});
    put(rig.client, "gap" + std::to_string(n), pattern(4 * kKiB, n));
  }
  EXPECT_TRUE(put(rig.client, "rest", pattern(64 * kKiB, 1), {.wait_for_room = false}));
  for (std::uint64_t n = 0; n < 16; ++n) {
    ASSERT_EQ(get(rig.client, std::to_string(n)), pattern(60 * kKiB, n));
  }
}

TEST(Compaction, EvictsLittleWhenColdObjectsAreScattered) {
  const Rig rig(4 * kMiB);
  for (std::uint64_t n = 0; n < 1024; ++n) put(rig.client, std::to_string(n), pattern(4 * kKiB, n));
  for (std::uint64_t n = 0; n < 1024; n += 2) get(rig.client, std::to_string(n));
  put(rig.client, "large", pattern(kQuarter, 0));
  EXPECT_LE(rig.stat("evicted_bytes"), 2 * kQuarter);
  for (std::uint64_t n = 0; n < 1024; n += 2) {
    ASSERT_EQ(get(rig.client, std::to_string(n)), pattern(4 * kKiB, n));
  }
}

TEST(Compaction, NeverMovesWhatIsBeingRead) {
  const Rig rig;
  put_each(rig.client, "abcd");
  const std::optional<View> view = must(rig.client.view("b"));
  const std::string most(3 * kQuarter, 'x');
  EXPECT_EQ(code_of(rig.client.put("most", source_of(most), {.wait_for_room = false})),
            Code::kStoreFull);
  EXPECT_TRUE(text_of(view.value().bytes()) == std::string(kQuarter, 'b'));
}

}  // namespace
}  // namespace tiffin::test

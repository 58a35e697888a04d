// Tests saving documents, loading them at other positions, and finding them in prompts.
#include <cmath>

#include "document_fixtures.h"
#include "test_disk_node.h"
#include "util/kernels/non_temporal.h"

namespace tiffin::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(Float16Conversion, EveryValueRoundTripsAndTiesRoundToEven) {
  for (std::uint32_t bits = 0; bits <= 0x7c00; ++bits) {
    const int exponent = static_cast<int>(bits >> 10U);
    const auto fraction = static_cast<float>(bits & 0x3ffU);
    const float value = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
    ASSERT_EQ(kernels::from_float16(bits | 0x8000U), bits == 0x7c00 ? -INFINITY : -value);
    ASSERT_EQ(kernels::to_float16(value), bits);
    if (bits == 0) continue;
    const float tie = (value + kernels::from_float16(bits - 1)) / 2;
    ASSERT_EQ(kernels::to_float16(tie), bits & ~1U);
    ASSERT_EQ(kernels::to_float16(std::nextafter(tie, INFINITY)), bits);
  }
  EXPECT_TRUE(std::isnan(kernels::from_float16(kernels::to_float16(NAN))));
}

TEST(Documents, EveryInstructionSetRotatesKeysCorrectlyAndIdentically) {
  const TestNode test_node(64 * kMiB);
  const std::string_view best = kernels::instruction_set();
  for (std::uint64_t seed = 0; seed < 24; ++seed) {
    const RelocatedDocument moved(test_node.client, seed);
    TokenCache first = moved.load(test_node.client);
    moved.expect_rotated(first);
    for (const std::string_view name : kernels::instruction_sets()) {
      ASSERT_TRUE(kernels::use_instruction_set(name));
      EXPECT_TRUE(moved.load(test_node.client).memory == first.memory) << name << ", seed " << seed;
    }
    ASSERT_TRUE(kernels::use_instruction_set(best));
  }
}

struct ThreeDocuments {
  explicit ThreeDocuments(const Client& client) {
    // Random bits include every kind of NaN.
    source.memory.assign(pattern(source.memory.size(), 1));
    for (const kv::Token token : {1U, 2U, 3U}) {
      const kv::Document document = must(kv::Document::create(std::vector(100, token), {}));
      EXPECT_TRUE(must(kv::save_document(client, document, source.pages(), source.tables)));
      placements.push_back({document, placements.size() * 100, 0});
    }
  }

  Result<std::vector<bool>> load(const Client& client, std::uint64_t start = 0,
                                 std::optional<std::uint64_t> stop = {}) {
    return kv::load_documents(client, placements, target.pages(), {target.tables, start, stop});
  }

  // Returns the boundaries of the token ranges that hold the source's bits, and checks that all
  // other tokens are unchanged.
  std::vector<std::size_t> filled_range_boundaries() {
    std::vector<std::size_t> ends;
    for (std::size_t token = 0; token < target.shape.tokens; ++token) {
      const bool filled = target.row(1, token) == source.row(1, token % 100);
      EXPECT_TRUE(filled || target.row(1, token) == std::string(target.row_bytes(), '-'));
      if (filled != (ends.size() % 2 == 1)) ends.push_back(token);
    }
    return ends;
  }

  static TokenShape shape(std::size_t page_tokens) {
    return {"bfloat16", 8, {{1, 0.5}, 0, 4}, page_tokens, 320};
  }
  TokenCache source{shape(16)};
  TokenCache target{shape(7)};
  std::vector<kv::Placement> placements;
};

TEST(Documents, AnOffsetOfZeroChangesNoBitAndOnlyTheRangeIsWritten) {
  const TestNode test_node(16 * kMiB);
  ThreeDocuments three(test_node.client);
  EXPECT_THAT(must(three.load(test_node.client, 33, 171)), ElementsAre(true, true, true));
  EXPECT_THAT(three.filled_range_boundaries(), ElementsAre(33, 171));
}

TEST(Documents, AMissingChunkSkipsOnlyItsOwnDocument) {
  const TestNode test_node(16 * kMiB);
  ThreeDocuments three(test_node.client);
  const std::string key = three.placements[1].document.keys(three.source.pages().format())[1];
  ASSERT_TRUE(put(test_node.client, key, "of the wrong size", {.overwrite = true}));
  EXPECT_THAT(must(three.load(test_node.client)), ElementsAre(true, false, true));
  EXPECT_THAT(three.filled_range_boundaries(), ElementsAre(0, 100, 200, 300));
}

TEST(Documents, LoadFromDiskAfterARestart) {
  TestDiskNode test_node(16 * kMiB);
  ThreeDocuments three(test_node.client());
  test_node.restart();
  EXPECT_THAT(must(three.load(test_node.client())), ElementsAre(true, true, true));
  EXPECT_THAT(three.filled_range_boundaries(), ElementsAre(0, 300));
}

TEST(Documents, BadPositionsAndTablesAreRejectedBeforeAnyWrite) {
  const TestNode test_node(16 * kMiB);
  const auto error_of = [&](const std::function<void(ThreeDocuments&)>& make_invalid) {
    ThreeDocuments three(test_node.client);
    make_invalid(three);
    const Result<std::vector<bool>> loaded = three.load(test_node.client);
    EXPECT_EQ(three.target.memory.find_first_not_of('-'), std::string::npos);
    return loaded.ok() ? "" : loaded.error().message;
  };
  EXPECT_THAT(error_of([](auto& three) { three.placements[1].position = 99; }),
              HasSubstr("overlap"));
  EXPECT_THAT(error_of([](auto& three) { three.placements[2].position = 300; }),
              HasSubstr("reach"));
  EXPECT_THAT(error_of([](auto& three) { three.target.tables[0][9] = 999; }), HasSubstr("999"));
  EXPECT_THAT(error_of([](auto& three) { three.target.tables[0][9] = three.target.tables[0][3]; }),
              HasSubstr("of its own"));
}

TEST(DocumentFinder, AgreesWithABruteForceSearch) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    Random random(seed);
    const auto some_tokens = [&](std::size_t count) {
      std::vector<kv::Token> tokens(count);
      for (kv::Token& token : tokens) token = static_cast<kv::Token>(random.below(2));
      return tokens;
    };
    kv::DocumentFinder finder;
    std::map<std::uint64_t, std::vector<kv::Token>> known;
    std::vector<kv::Token> prompt;
    for (int step = 0; step < 12; ++step) {
      const std::vector<kv::Token> document = some_tokens(1 + random.below(step < 2 ? 4 : 40));
      const std::uint64_t id = must(finder.add(document));
      known[id] = document;
      if (random.below(4) == 0) finder.remove(id), known.erase(id);
      for (const auto& part : {some_tokens(random.below(5)), document})
        prompt.insert(prompt.end(), part.begin(), part.end());
    }
    std::vector<std::pair<std::uint64_t, std::uint64_t>> expected;
    for (std::size_t i = 0; i < prompt.size();) {
      std::pair<std::size_t, std::uint64_t> longest;
      for (const auto& [id, tokens] : known) {
        if (tokens.size() <= prompt.size() - i &&
            std::ranges::equal(tokens, std::span(prompt).subspan(i, tokens.size())))
          longest = std::max(longest, {tokens.size(), id});
      }
      if (longest.first > 0) expected.emplace_back(longest.second, i);
      i += std::max<std::size_t>(1, longest.first);
    }
    decltype(expected) found;
    for (const auto& [id, position] : finder.find(prompt)) found.emplace_back(id, position);
    ASSERT_EQ(found, expected) << "seed " << seed;
  }
}

TEST(DocumentFinder, GivesUpWhereNearMissesWouldMakeItQuadratic) {
  kv::DocumentFinder finder;
  for (std::size_t length = 513; length < 1024; ++length) {
    std::vector<kv::Token> near_miss(length, 7);
    near_miss.back() = 8;
    must(finder.add(near_miss));
  }
  for (const std::size_t repeats : {1030U, 20'000U}) {
    std::vector<kv::Token> prompt(repeats, 7);
    prompt.push_back(8);
    EXPECT_EQ(finder.find(prompt).size(), repeats == 1030 ? 1U : 0U);
  }
}

}  // namespace
}  // namespace tiffin::test

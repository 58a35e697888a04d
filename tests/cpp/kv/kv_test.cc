// Tests block keys, and matching, leasing, loading and saving prefixes under full attention.
#include "tiffin/kv.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "support.h"
#include "util/errors.h"

namespace tiffin::test {
namespace {

std::vector<kv::Token> count_to(std::size_t count) {
  std::vector<kv::Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

// Two groups that differ in every way: dtype, shape, layers, block size and sharding.
std::vector<kv::Group> two_groups() {
  return {{"attention", {0, 1, 2}, "float16", 4, {2, 4, 8}, "", 2},
          {"indexer", {1}, "uint8", 6, {6, 33}}};
}

// An engine's cache. The head axis precedes the page axis in memory, so no page is contiguous.
struct Engine {
  static constexpr std::size_t kPages = 16;

  Engine(const kv::Layout& layout, std::uint32_t shard, std::optional<std::uint64_t> seed)
      : memory(seed ? pattern(16 * kKiB, *seed) : std::string(16 * kKiB, '-')),
        pages(must(kv::Pages::create(layout, describe(shard)))) {}

  std::vector<kv::GroupPages> describe(std::uint32_t shard) {
    auto* const base = reinterpret_cast<std::byte*>(memory.data());
    kv::GroupPages attention{{}, shard};
    for (std::size_t layer = 0; layer < 3; ++layer) {
      attention.tensors.push_back(
          {base + (layer * 2048), 2, {{kPages, 64}, {2, 1024}, {4, 16}, {8, 2}}});
    }
    return {attention, {{{base + 8192, 1, {{kPages, 256}, {6, 33}, {33, 1}}}}}};
  }

  std::string attention_page(std::size_t page) const {
    std::string bytes;
    for (std::size_t head = 0; head < 6; ++head)
      bytes += memory.substr((head * 1024) + (page * 64), 64);
    return bytes;
  }
  std::string indexer_page(std::size_t page) const {
    return memory.substr(8192 + (page * 256), 198);
  }

  std::string memory;
  kv::Pages pages;
};

class Kv : public ::testing::Test {
 protected:
  void save_both_shards() {
    for (const Engine* rank : {&rank0, &rank1}) {
      ASSERT_EQ(must(kv::save(test_node.client, prompt, rank->pages, in_order)), 36);
    }
  }

  std::uint64_t match(const kv::Context& context, const kv::Layout& other) const {
    return must(
        kv::match(test_node.client, must(kv::Prompt::create(other, count_to(40), context))));
  }

  void remove_block(std::size_t group, std::uint32_t shard, std::size_t block) const {
    const kv::Digest key = prompt.keys(group, shard)[block];
    ASSERT_TRUE(must(test_node.client.with_kind(KeyKind::kBlock).remove({key.data(), key.size()})));
  }

  TestNode test_node;
  kv::Layout layout = must(kv::Layout::create("model", "1", two_groups()));
  kv::Prompt prompt = must(kv::Prompt::create(layout, count_to(40)));
  Engine rank0{layout, 0, 1};
  Engine rank1{layout, 1, 2};
  kv::Transfer in_order{{count_to(10), count_to(6)}};
};

TEST_F(Kv, LoadsBitForBitIntoOtherPagesAndTouchesNoOthers) {
  save_both_shards();
  const Engine fresh(layout, 1, std::nullopt);
  const kv::Transfer shuffled{{{9, 3, 15, 0, 7, 1, 2, 8, 4, 5}, {5, 4, 3, 2, 1, 0}}, 12};
  EXPECT_EQ(must(kv::load(test_node.client, prompt, fresh.pages, shuffled)), 36);
  for (std::size_t block = 0; block < 10; ++block) {
    EXPECT_EQ(fresh.attention_page(shuffled.page_tables[0][block]),
              block >= 3 && block < 9 ? rank1.attention_page(block) : std::string(384, '-'));
  }
  for (std::size_t block = 0; block < 6; ++block) {
    // The replicated group is stored once, by the first rank.
    EXPECT_EQ(fresh.indexer_page(5 - block),
              block >= 2 ? rank0.indexer_page(block) : std::string(198, '-'));
  }
  EXPECT_EQ(test_node.stat("objects"), 10 + 10 + 6);
}

TEST_F(Kv, AMatchNeedsEveryGroupAndEveryShard) {
  must(kv::save(test_node.client, prompt, rank0.pages, in_order));
  EXPECT_EQ(match({}, layout), 0);
  save_both_shards();
  EXPECT_EQ(match({}, layout), 36);
  remove_block(0, 1, 7);
  EXPECT_EQ(match({}, layout), 24);
  remove_block(1, 0, 2);
  EXPECT_EQ(match({}, layout), 12);
  EXPECT_EQ(
      must(kv::load(test_node.client, prompt, Engine(layout, 0, std::nullopt).pages, in_order)),
      12);
}

TEST_F(Kv, AnyChangeToTheLayoutMisses) {
  save_both_shards();
  const std::vector<std::function<void(kv::Group&)>> changes{
      [](auto& group) { group.dtype = "bfloat16"; },
      [](auto& group) { group.layers = {3, 4, 5}; },
      [](auto& group) { group.page_shape = {4, 2, 8}; },
      [](auto& group) { group.block_tokens = 2; },
      [](auto& group) { group.page_format = "other"; },
      [](auto& group) { group.shards = 1; },
      [](auto& group) { group.context_shards = 2; },
      [](auto& group) { group.stage = 1; },
      [](auto& group) { group.attention = kv::Attention::kRecurrent; }};
  for (const auto& change : changes) {
    std::vector<kv::Group> groups = two_groups();
    change(groups[0]);
    EXPECT_EQ(match({}, must(kv::Layout::create("model", "1", groups))), 0);
  }
  EXPECT_EQ(match({}, must(kv::Layout::create("model", "2", two_groups()))), 0);
  EXPECT_EQ(match({}, must(kv::Layout::create("model1", "", two_groups()))), 0);
  EXPECT_EQ(match({}, must(kv::Layout::create("model", "1", two_groups()))), 36);
}

TEST_F(Kv, AdaptersAndSaltsShareNoBlocks) {
  prompt = must(kv::Prompt::create(layout, count_to(40), {.adapter = "x"}));
  save_both_shards();
  EXPECT_EQ(match({.adapter = "x"}, layout), 36);
  EXPECT_EQ(match({.adapter = "y"}, layout), 0);
  EXPECT_EQ(match({}, layout), 0);
  EXPECT_EQ(match({.salt = "x"}, layout), 0);
}

TEST_F(Kv, AMatchStopsBeforeADifferentImage) {
  const std::string image = pattern(32, 0);
  const auto with = [](std::string id) { return kv::Context{.media = {{std::move(id), 14, 8}}}; };
  prompt = must(kv::Prompt::create(layout, count_to(40), with(image)));
  save_both_shards();
  EXPECT_EQ(match(with(image), layout), 36);
  EXPECT_EQ(match({}, layout), 12);
  EXPECT_EQ(match({.media = {{image, 15, 8}}}, layout), 12);
  for (std::size_t other = 0; other < 100'000; ++other) {
    std::string id = other < 256 ? image : pattern(32, other);
    if (other < 256) id[other / 8] = static_cast<char>(id[other / 8] ^ (1 << (other % 8)));
    ASSERT_EQ(match(with(id), layout), 12) << other;
  }
}

TEST_F(Kv, ALeaseProtectsAPrefixUntilItIsLoaded) {
  save_both_shards();
  const kv::LeasedPrefix leased = must(kv::lease(test_node.client, prompt, 1h));
  EXPECT_EQ(leased.tokens, 36);
  test_node.churn(4 * kKiB);
  for (const std::uint32_t shard : {0U, 1U}) {
    const Engine fresh(layout, shard, std::nullopt);
    EXPECT_EQ(must(kv::load(test_node.connect(), prompt, fresh.pages, in_order, leased.lease.id())),
              36);
    EXPECT_EQ(fresh.attention_page(8), (shard == 0 ? rank0 : rank1).attention_page(8));
  }
  EXPECT_TRUE(eventually([&] { return test_node.stat("leases") == 0; }));
  EXPECT_EQ(test_node.stat("hits"), 9 + 9 + 6);
}

TEST_F(Kv, AFullStoreShortensASave) {
  put(test_node.client, "pinned", pattern(kMiB - 4000, 0), {.pin = Pin::kHard});
  EXPECT_EQ(must(kv::save(test_node.client, prompt, rank0.pages, in_order)), 24);
}

TEST_F(Kv, BadTransfersAreRefusedBeforeAnythingMoves) {
  save_both_shards();
  const Engine fresh(layout, 0, std::nullopt);
  const auto error_of = [&](const kv::Transfer& transfer) {
    return message_of(kv::load(test_node.client, prompt, fresh.pages, transfer));
  };
  EXPECT_THAT(error_of({{count_to(10)}}), HasSubstr("1 page tables"));
  EXPECT_THAT(error_of({{count_to(10), count_to(5)}}), HasSubstr("36 tokens need 6"));
  EXPECT_THAT(error_of({{count_to(10), {0, 1, 2, 3, 4, 16}}}), HasSubstr("names page 16"));
  EXPECT_THAT(error_of({{count_to(10), {0, 1, 2, 3, 4, 4}}}), HasSubstr("two blocks into page 4"));
  EXPECT_THAT(error_of({in_order.page_tables, 4}), HasSubstr("a multiple of 12"));
  EXPECT_THAT(error_of({in_order.page_tables, 0, 41}), HasSubstr("prompt's 40"));
  EXPECT_EQ(fresh.memory, std::string(16 * kKiB, '-'));
}

TEST(KeyVectors, MatchTheDocumentedKeys) {
  auto vectors = nlohmann::json::parse(std::ifstream(TIFFIN_SOURCE_DIR "/docs/key-vectors.json"));
  const auto canonical =
      nlohmann::json::parse(std::ifstream(TIFFIN_SOURCE_DIR "/docs/canonical-key-vectors.json"));
  ASSERT_FALSE(vectors.empty() || canonical.empty());
  vectors.insert(vectors.end(), canonical.begin(), canonical.end());
  for (const auto& vector : vectors) {
    std::vector<kv::Group> groups;
    for (const auto& group : vector["groups"]) {
      groups.push_back({group["name"], group["layers"], group["dtype"], group["block_tokens"],
                        group["page_shape"], group["page_format"], group["shards"],
                        kv::Attention{group.value<std::uint8_t>("attention", 0)},
                        group.value("window", 0U), group.value("context_shards", 1U),
                        group.value("stage", 0U)});
      if (group.contains("canonical")) {
        groups.back().canonical = {group["canonical"]["page_tokens"],
                                   group["canonical"]["stage_layers"]};
      }
    }
    kv::Context context{vector["adapter"], vector["salt"], {}};
    for (const auto& item : vector["media"]) {
      context.media.push_back({item["id"], item["offset"], item["length"]});
    }
    const kv::Layout layout = must(kv::Layout::create(
        vector["model"].get<std::string>(), vector["revision"].get<std::string>(), groups));
    const kv::Prompt prompt =
        must(kv::Prompt::create(layout, vector["tokens"].get<std::vector<kv::Token>>(), context));
    std::vector<std::string> keys;
    for (const kv::Digest& key : prompt.keys(vector["group"], vector["shard"])) {
      std::string& hex = keys.emplace_back();
      for (const char byte : key) hex += fmt::format("{:02x}", static_cast<unsigned char>(byte));
    }
    EXPECT_EQ(keys, vector["keys"].get<std::vector<std::string>>());
  }
}

}  // namespace
}  // namespace tiffin::test

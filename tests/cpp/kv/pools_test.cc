// Tests how Pools divides a memory budget. The worked examples come from TensorRT-LLM's
// KVCacheManager, with block counts rounded down.
#include "tiffin/model.h"
#include "toy_engine.h"

namespace tiffin::test {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using Numbers = std::vector<std::uint64_t>;

// Returns a layout of sliding-window groups, with the given bytes per token.
kv::Layout windows_of(const Numbers& windows, const Numbers& bytes, std::uint32_t block_tokens) {
  std::vector<kv::Group> groups;
  for (std::size_t i = 0; i < windows.size(); ++i) {
    groups.push_back(toy_group(Attention::kSliding, windows[i], block_tokens));
    groups.back().dtype = "uint8";
    groups.back().page_shape = {block_tokens, bytes[i]};
  }
  return must(kv::Layout::create("toy", "", groups));
}

template <class T>
std::vector<T> field_of_each(const kv::Pools& pools, T kv::Pool::* field) {
  std::vector<T> values;
  for (const kv::Pool& pool : pools.pools()) values.push_back(pool.*field);
  return values;
}

TEST(Pools, WindowsAreClampedToWhatOneSequenceCanHave) {
  const auto clamped = [](const kv::Budget& budget) {
    return field_of_each(
        must(kv::Pools::create(windows_of({100, 200, 7000}, {32, 24, 16}, 1), budget)),
        &kv::Pool::window);
  };
  EXPECT_THAT(clamped({129402}), ElementsAre(100, 200, 7000));
  EXPECT_THAT(clamped({24276}), ElementsAre(100, 200, 1017));
  EXPECT_THAT(clamped({24276, 134}), ElementsAre(100, 134, 134));
  EXPECT_THAT(clamped({8404}), ElementsAre(100, 130, 130));
  EXPECT_THAT(clamped({3673}), ElementsAre(51, 51, 51));
}

TEST(Pools, SharesByWindow) {
  const auto pools = [](const Numbers& bytes, std::uint64_t memory) {
    return must(kv::Pools::create(windows_of({1024, 4096, 8192}, bytes, 1),
                                  {.memory_bytes = memory, .split = kv::Split::kWindow}));
  };
  const auto about = [](double first, double second, double third) {
    return ElementsAre(DoubleNear(first, 5e-5), DoubleNear(second, 5e-5), DoubleNear(third, 5e-5));
  };
  EXPECT_THAT(field_of_each(pools({1, 1, 1}, 16384), &kv::Pool::share),
              about(0.0769, 0.3077, 0.6154));
  EXPECT_THAT(field_of_each(pools({1, 1, 1}, 16384), &kv::Pool::pages),
              ElementsAre(1260, 5041, 10082));
  EXPECT_THAT(field_of_each(pools({2, 12, 2}, kMiB), &kv::Pool::share),
              about(0.0303, 0.7273, 0.2424));
  EXPECT_THAT(field_of_each(pools({8, 2, 1}, kMiB), &kv::Pool::share),
              about(0.3333, 0.3333, 0.3333));
}

constexpr std::string_view kFourLayers = R"("num_hidden_layers": 4, "num_attention_heads": 8,
    "head_dim": 64, "dtype": "float16")";

kv::Layout four_layers() {
  const kv::Model model = must(kv::Model::from_config(
      "{" + std::string(kFourLayers) +
      R"(, "layer_types": ["attention", "attention", "attention", "attention"]})"));
  return must(kv::Layout::create(
      "toy", "", must(kv::groups_of(model, {.block_tokens = 32, .windows = {64, 128}}))));
}

TEST(Pools, BlocksAreRoundedDown) {
  const auto pages = [](kv::Split split, std::vector<double> shares = {}) {
    return field_of_each(must(kv::Pools::create(four_layers(), {.memory_bytes = 32 * kMiB,
                                                                .split = split,
                                                                .shares = std::move(shares)})),
                         &kv::Pool::pages);
  };
  EXPECT_EQ(four_layers().block_bytes(0), 32 * 4096);
  EXPECT_THAT(pages(kv::Split::kEqual), ElementsAre(128, 128));
  EXPECT_THAT(pages(kv::Split::kWindow), ElementsAre(85, 170));
  // A window of 64 can touch 3 blocks, and one of 128 can touch 5.
  EXPECT_THAT(pages(kv::Split::kDemand), ElementsAre(96, 160));
  EXPECT_THAT(pages(kv::Split::kDemand, {0.75, 0.25}), ElementsAre(192, 64));
}

TEST(Pools, AvailableTokensAreThoseOfTheTightestPoolAndNeverNegative) {
  const auto available = [](std::uint64_t extra, std::uint64_t draft, const Numbers& free_pages) {
    const kv::Budget budget{
        .memory_bytes = 32 * kMiB, .extra_tokens = extra, .draft_tokens = draft};
    return must(kv::Pools::create(four_layers(), budget)).available_tokens(free_pages);
  };
  EXPECT_EQ(available(2, 3, {86, 171}), 2747);
  EXPECT_EQ(available(2, 3, {85, 170}), 2715);
  EXPECT_EQ(available(0, 4, {0, 0}), 0);
}

TEST(Pools, VariableWindowsRequireAConfigWithLayerTypes) {
  const kv::Model bare = must(kv::Model::uniform(4, 8, 64));
  const kv::Model untyped = must(kv::Model::from_config("{" + std::string(kFourLayers) + "}"));
  EXPECT_THAT(message_of(kv::groups_of(bare, {.windows = {64, 128}})),
              HasSubstr("need a model config"));
  EXPECT_THAT(message_of(kv::groups_of(untyped, {.windows = {64, 128}})),
              HasSubstr("no layer_types"));
  EXPECT_EQ(must(kv::groups_of(bare, {.windows = {64, 64}}))[0].window, 64);
}

TEST(Pools, BadBudgetsAreRefused) {
  const auto error_of = [](const kv::Budget& budget) {
    return message_of(kv::Pools::create(four_layers(), budget));
  };
  EXPECT_THAT(error_of({1000}), HasSubstr("one token takes 256"));
  EXPECT_THAT(error_of({kGiB, 0}), HasSubstr("max_tokens is 0"));
  EXPECT_THAT(error_of({.memory_bytes = kGiB, .shares = {1}}), HasSubstr("has 2 pools"));
  EXPECT_THAT(error_of({.memory_bytes = kGiB, .shares = {0.5, 0.6}}), HasSubstr("add up to 1.1"));
  EXPECT_THAT(error_of({.memory_bytes = kGiB, .shares = {1.5, -0.5}}), HasSubstr("is -0.5"));
}

TEST(Pools, NeverExceedTheBudgetAndServeTheLongestSequence) {
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto size = [&] { return static_cast<std::uint32_t>(1 + random.below(8)); };
    const kv::Budget budget{.memory_bytes = 600 + random.below(4000),
                            .max_tokens = 1 + random.below(200),
                            .typical_tokens = random.below(50),
                            .extra_tokens = random.below(3),
                            .draft_tokens = random.below(3),
                            .split = static_cast<kv::Split>(random.below(3))};
    ToyEngine engine({toy_group(Attention::kFull, 0, size()),
                      toy_group(Attention::kSliding, 1 + random.below(40), size()),
                      toy_group(Attention::kChunked, 1 + random.below(40), size()),
                      toy_group(Attention::kRecurrent, 0, size())},
                     budget);
    ASSERT_LE(engine.pools.bytes(), budget.memory_bytes);
    const Tokens longest = count_from(0, engine.pools.max_tokens());
    ASSERT_TRUE(must(engine.manager.fits({std::span(longest).first(1), longest.size() - 1})));
    ASSERT_FALSE(must(engine.manager.fits({longest, 1})));
    engine.serve(longest);
  }
}

}  // namespace
}  // namespace tiffin::test

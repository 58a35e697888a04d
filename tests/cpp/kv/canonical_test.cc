// Tests that engines of different shapes share the blocks of a canonical group, byte for byte.
#include <numeric>

#include "fake_gpu.h"
#include "test_cluster.h"
#include "test_disk_node.h"

namespace tiffin::test {
namespace {

using ::testing::HasSubstr;

constexpr std::uint32_t kModelLayers = 6;
constexpr std::uint32_t kModelHeads = 4;
constexpr std::uint32_t kStoredTokens = 4;
constexpr std::uint32_t kPromptTokens = 96;
constexpr std::uint32_t kWindowTokens = 18;

struct EngineShape {
  std::uint32_t tensor_ranks = 1;
  std::vector<std::uint32_t> stage_layers = {kModelLayers};
  std::uint32_t page_tokens = kStoredTokens;
  std::uint32_t kernel_tokens = kStoredTokens;
  bool heads_are_outer = true;
  std::size_t row_bytes = 16;
  std::uint64_t window = 0;
  int gpu = kHost;
};

kv::Group canonical_group(const EngineShape& shape) {
  return {.name = "kv",
          .layers = count_from(0, kModelLayers),
          .dtype = "uint8",
          .block_tokens = kStoredTokens,
          .page_shape = {kStoredTokens, shape.row_bytes},
          .shards = kModelHeads,
          .attention = shape.window != 0 ? kv::Attention::kSliding : kv::Attention::kFull,
          .window = shape.window,
          .canonical = kv::Canonical{shape.page_tokens, shape.stage_layers}};
}

// One rank's cache. The prompt's pages lie in it in reverse order.
class ShapedRank {
 public:
  ShapedRank(const kv::Layout& layout, const EngineShape& shape, std::uint32_t stage,
             std::uint32_t rank)
      : shape_(shape),
        first_layer_(
            std::accumulate(shape.stage_layers.begin(), shape.stage_layers.begin() + stage, 0U)),
        layers_(shape.stage_layers[stage]),
        first_head_(rank * kModelHeads / shape.tensor_ranks),
        heads_(std::max(1U, kModelHeads / shape.tensor_ranks)),
        memory_(layers_ * layer_bytes(), '-'),
        pages(must(kv::Pages::create(layout, {describe(stage, rank)}))) {
    if (shape.gpu != kHost) on_device_.emplace(source_of(memory_));
  }

  // Returns the cache's bytes if it has exactly the KV of the tokens [start, stop).
  std::string with_tokens(std::uint64_t start, std::uint64_t stop) const {
    std::string bytes(memory_.size(), '-');
    for (std::uint64_t layer = 0; layer < layers_; ++layer) {
      for (std::uint64_t head = 0; head < heads_; ++head) {
        for (std::uint64_t token = start; token < stop; ++token) {
          const std::uint64_t seed =
              ((((first_layer_ + layer) * kModelHeads) + first_head_ + head) * kPromptTokens) +
              token;
          bytes.replace(offset_of(layer, head, token), shape_.row_bytes,
                        pattern(shape_.row_bytes, seed));
        }
      }
    }
    return bytes;
  }
  void hold(std::uint64_t start, std::uint64_t stop) {
    std::ranges::copy(with_tokens(start, stop), memory_.begin());
  }
  bool holds(std::uint64_t start, std::uint64_t stop) const {
    return memory_ == with_tokens(start, stop);
  }

 private:
  std::size_t layer_bytes() const { return shape_.row_bytes * heads_ * kPromptTokens; }
  std::size_t entry_bytes() const { return shape_.row_bytes * heads_ * shape_.kernel_tokens; }
  std::size_t head_stride() const {
    return shape_.row_bytes * (shape_.heads_are_outer ? shape_.kernel_tokens : 1);
  }
  std::size_t token_stride() const {
    return shape_.row_bytes * (shape_.heads_are_outer ? 1 : heads_);
  }
  std::size_t offset_of(std::uint64_t layer, std::uint64_t head, std::uint64_t token) const {
    const std::uint64_t page = ((kPromptTokens - 1 - token) / shape_.page_tokens);
    const std::uint64_t slot = (page * shape_.page_tokens) + (token % shape_.page_tokens);
    return (layer * layer_bytes()) + (slot / shape_.kernel_tokens * entry_bytes()) +
           (head * head_stride()) + (slot % shape_.kernel_tokens * token_stride());
  }

  kv::GroupPages describe(std::uint32_t stage, std::uint32_t rank) {
    const std::uint32_t savers = std::max(1U, shape_.tensor_ranks / kModelHeads);
    kv::GroupPages group{{}, first_head_, false, stage, rank % savers, savers};
    const auto axis = [](std::size_t length, std::size_t stride) {
      return Axis{length, static_cast<std::ptrdiff_t>(stride)};
    };
    for (std::uint32_t layer = 0; layer < layers_; ++layer) {
      group.tensors.push_back(
          {reinterpret_cast<std::byte*>(&memory_[layer * layer_bytes()]),
           1,
           {axis(kPromptTokens / shape_.kernel_tokens, entry_bytes()), axis(heads_, head_stride()),
            axis(shape_.kernel_tokens, token_stride()), axis(shape_.row_bytes, 1)},
           true,
           shape_.gpu});
    }
    return group;
  }

  EngineShape shape_;
  std::uint32_t first_layer_;
  std::uint32_t layers_;
  std::uint32_t first_head_;
  std::uint32_t heads_;
  std::string memory_;
  std::optional<DeviceRange> on_device_;

 public:
  kv::Pages pages;
};

struct ShapedEngine {
  explicit ShapedEngine(EngineShape given, const std::string& salt = {})
      : shape(std::move(given)),
        layout(must(kv::Layout::create("model", "", {canonical_group(shape)}))),
        prompt(must(kv::Prompt::create(layout, count_from(0, kPromptTokens), {.salt = salt}))) {
    for (std::uint32_t stage = 0; stage < shape.stage_layers.size(); ++stage) {
      for (std::uint32_t rank = 0; rank < shape.tensor_ranks && shape.stage_layers[stage] > 0;
           ++rank)
        ranks.emplace_back(layout, shape, stage, rank);
    }
  }

  kv::Transfer transfer(std::uint64_t start, std::uint64_t stop) const {
    std::vector<kv::PageId> table = count_from(0, kPromptTokens / shape.page_tokens);
    std::ranges::reverse(table);
    return {{table}, start, stop};
  }

  // Returns the bytes that each rank has copied.
  std::vector<std::uint64_t> save(const Client& client, std::uint64_t start = 0,
                                  std::uint64_t stop = kPromptTokens) {
    const std::vector<kv::Move> moves = must(kv::plan_save(prompt, transfer(start, stop)));
    std::vector<std::uint64_t> bytes;
    for (ShapedRank& rank : ranks) {
      rank.hold(start, stop);
      bytes.push_back(must(kv::save_blocks(client, rank.pages, moves)).bytes);
    }
    return bytes;
  }

  // Leases the hit, and loads it in each way that a rank can. Each load must be exact.
  std::uint64_t load(const Client& client) {
    const kv::LeasedPrefix leased = must(kv::lease(client, prompt, 1h));
    const std::uint64_t stop = leased.tokens;
    const std::uint64_t start = kv::first_needed_block(layout.groups()[0], stop) * kStoredTokens;
    EXPECT_EQ(start % shape.page_tokens, 0);
    const std::vector<kv::Move> moves = must(kv::plan_load(prompt, transfer(0, stop)));
    const kv::Locations locations = must(kv::Locations::decode(leased.locations.encode()));
    for (ShapedRank& rank : ranks) {
      for (const auto& by_layer : {std::optional(kv::LayerProgress()), {}}) {
        rank.hold(0, 0);
        const kv::Moved moved =
            must(kv::load_blocks(client, rank.pages, moves, {true, by_layer, locations}));
        EXPECT_EQ(std::ranges::count(moved.done, false), 0);
        EXPECT_TRUE(rank.holds(start, stop));
      }
      for (const LeaseId lease : {LeaseId::kNone, leased.lease.id()}) {
        rank.hold(0, 0);
        EXPECT_EQ(must(kv::load(client, prompt, rank.pages, transfer(0, stop), lease,
                                lease == LeaseId::kNone ? kv::Locations() : locations, {})),
                  stop);
        EXPECT_TRUE(rank.holds(start, stop));
      }
    }
    must(leased.lease.release());
    return stop;
  }

  EngineShape shape;
  kv::Layout layout;
  kv::Prompt prompt;
  std::deque<ShapedRank> ranks;
};

EngineShape random_shape(Random& random, std::uint64_t window) {
  EngineShape shape{.tensor_ranks = 1U << random.below(4), .window = window};
  shape.stage_layers.assign(1 + random.below(3), 0);
  for (std::uint32_t layer = 0; layer < kModelLayers; ++layer)
    ++shape.stage_layers[random.below(shape.stage_layers.size())];
  shape.kernel_tokens = kStoredTokens << random.below(2);
  shape.page_tokens = shape.kernel_tokens * static_cast<std::uint32_t>(1 + random.below(3));
  shape.heads_are_outer = random.one_in(2);
  return shape;
}

// Two engines save half of a prompt each, and a third loads it. All three differ at random.
void expect_sharing(const Client& writer, const Client& reader, std::uint64_t seeds,
                    std::size_t row_bytes = 16, int gpu = kHost) {
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto engine = [&] {
      EngineShape shape = random_shape(random, seed % 3 == 2 ? kWindowTokens : 0);
      // With a window, the second part is shorter than it, so the load needs both engines' blocks.
      if (shape.window != 0 && shape.page_tokens > 8) shape.page_tokens = 8;
      shape.row_bytes = row_bytes;
      shape.gpu = gpu;
      return ShapedEngine(shape, fmt::format("{} {}", seed, row_bytes));
    };
    const std::uint64_t middle = seed % 3 == 2 ? kPromptTokens - 8 : kPromptTokens / 2;
    engine().save(writer, 0, middle);
    engine().save(writer, middle, kPromptTokens);
    ShapedEngine loader = engine();
    ASSERT_TRUE(
        eventually([&] { return must(kv::match(reader, loader.prompt)) == kPromptTokens; }));
    EXPECT_EQ(loader.load(reader), kPromptTokens);
  }
}

TEST(Canonical, EnginesOfAnyShapeShareBlocks) {
  const TestNode node({.memory_bytes = 16 * kMiB, .max_objects = 100'000});
  expect_sharing(node.client, node.client, 30);
}

TEST(Canonical, EnginesShareThroughANodeOnTheNetwork) {
  const TestNode node = listening_node();
  const Client remote = must(Client::connect("tcp://" + address_of(node), {.timeout = 60s}));
  expect_sharing(remote, remote, 3);
}

TEST(Canonical, EnginesShareInACluster) {
  TestCluster cluster(2, 16 * kMiB);
  // Short rows are staged, and long ones are received into the pages.
  for (const std::size_t row_bytes : {16U, 512U})
    expect_sharing(cluster.nodes[0].client, cluster.nodes[1].client, 3, row_bytes);
}

class CanonicalOnGpu : public FakeGpuTest {};

TEST_F(CanonicalOnGpu, EnginesOfAnyShapeShareBlocks) {
  TestCluster cluster(2, 16 * kMiB);
  register_arena(cluster.nodes[0].client);
  expect_sharing(cluster.nodes[0].client, cluster.nodes[0].client, 3, 32, kSoundGpu);
  EXPECT_EQ(must(cluster.nodes[0].client.gpu_stats()).staged_bytes, 0);
  expect_sharing(cluster.nodes[0].client, cluster.nodes[1].client, 3, 48, kSoundGpu);
}

TEST(Canonical, AnotherSplitIsFoundOnDiskAfterARestart) {
  TestDiskNode node(8 * kMiB);
  ShapedEngine({.stage_layers = {1, 3, 2}}).save(node.client());
  must(node.client().flush());
  node.restart();
  EXPECT_EQ(ShapedEngine({.tensor_ranks = 2, .stage_layers = {3, 3}}).load(node.client()),
            kPromptTokens);
}

TEST(Canonical, AStageReadsOnlyItsLayersFromAnotherNode) {
  TestCluster cluster(2, 16 * kMiB);
  ShapedEngine({.row_bytes = 512}).save(cluster.nodes[0].client);
  ShapedEngine staged({.stage_layers = {2, 4}, .row_bytes = 512});
  const Client& reader = cluster.nodes[1].client;
  ASSERT_TRUE(eventually([&] { return must(kv::match(reader, staged.prompt)) == kPromptTokens; }));
  const kv::LeasedPrefix leased = must(kv::lease(reader, staged.prompt, 1h));
  const auto moves = must(kv::plan_load(staged.prompt, staged.transfer(0, kPromptTokens)));
  for (const ShapedRank& rank : staged.ranks) {
    must(kv::load_blocks(reader, rank.pages, moves, {true, {}, leased.locations}));
    EXPECT_TRUE(rank.holds(0, kPromptTokens));
  }
  EXPECT_TRUE(
      eventually([&] { return cluster.total("sent_bytes") == cluster.total("put_bytes"); }));
}

TEST(Canonical, RanksThatHoldOneHeadDivideItsSaves) {
  const TestNode node;
  constexpr std::uint64_t kBytes = std::uint64_t{kModelLayers} * kModelHeads * kPromptTokens * 16;
  EXPECT_THAT(ShapedEngine({.tensor_ranks = 8}).save(node.client), ::testing::Each(kBytes / 8));
  EXPECT_THAT(ShapedEngine({.page_tokens = 8}).save(node.client), ::testing::Each(0));
  EXPECT_EQ(node.stat("put_bytes"), kBytes);

  // A sequence that decodes saves one page at a time.
  ShapedEngine decoding({.tensor_ranks = 8, .page_tokens = 4}, "another prompt");
  EXPECT_NE(decoding.save(node.client, 0, 4), decoding.save(node.client, 4, 8));
  EXPECT_EQ(decoding.load(node.client), 8);
}

TEST(Canonical, AHitNeedsEveryHeadAndStageAndEndsWithAPage) {
  const TestNode node;
  ShapedEngine writer({.stage_layers = {4, 2}});
  writer.save(node.client);
  const auto remove = [&](std::uint32_t head, std::size_t block) {
    const kv::Digest key = writer.prompt.keys(0, head)[block];
    ASSERT_TRUE(must(node.client.with_kind(KeyKind::kBlock).remove({key.data(), key.size()})));
  };
  remove(3, 17);
  EXPECT_EQ(ShapedEngine({}).load(node.client), 68);
  EXPECT_EQ(ShapedEngine({.page_tokens = 24}).load(node.client), 48);
  remove(0, 0);
  EXPECT_EQ(ShapedEngine({}).load(node.client), 0);

  ShapedEngine first_stage_only({.stage_layers = {4, 2}}, "another prompt");
  first_stage_only.ranks.pop_back();
  first_stage_only.save(node.client);
  EXPECT_EQ(ShapedEngine({}, "another prompt").load(node.client), 0);
}

TEST(Canonical, APlanWithoutItsLeaseMissesAnotherSplit) {
  const TestNode node;
  ShapedEngine({.stage_layers = {3, 3}}).save(node.client);
  const ShapedEngine reader({});
  const auto moves = must(kv::plan_load(reader.prompt, reader.transfer(0, kPromptTokens)));
  EXPECT_THAT(must(kv::load_blocks(node.client, reader.ranks[0].pages, moves)).done,
              ::testing::Each(false));
  EXPECT_TRUE(reader.ranks[0].holds(0, 0));
}

TEST(Canonical, APrefixOutlivesItsContinuationInAnotherSplit) {
  const TestNode node({.memory_bytes = kMiB, .max_objects = 10'000, .eviction = Eviction::kLru});
  ShapedEngine whole({.row_bytes = 128});
  ShapedEngine staged({.stage_layers = {3, 3}, .row_bytes = 128});
  whole.save(node.client, 0, 48);
  staged.save(node.client, 48, kPromptTokens);
  for (int filler = 0; node.stat("evictions") < 8; ++filler)
    ASSERT_TRUE(put(node.client, std::to_string(filler), pattern(4 * kKiB, 1)));
  // The prefix is the least recently used, but its continuation goes first.
  const std::uint64_t hit = whole.load(node.client);
  EXPECT_GE(hit, 48);
  EXPECT_LT(hit, kPromptTokens);
}

TEST(Canonical, APageIsCopiedWithAllItsHeadsAndBlocks) {
  ShapedEngine engine({.page_tokens = 24, .kernel_tokens = 8, .heads_are_outer = false});
  ShapedRank& rank = engine.ranks[0];
  rank.hold(0, 24);
  must(rank.pages.copy(0, 3, 0));
  must(rank.pages.copy(0, 1, 3));
  EXPECT_FALSE(rank.holds(0, 24));
  must(rank.pages.copy(0, 0, 3));
  must(rank.pages.copy(0, 1, 0));
  EXPECT_TRUE(rank.holds(0, 24));
}

TEST(Canonical, InvalidDescriptionsAreRefused) {
  const auto error_of = [](const std::function<void(kv::Group&)>& change) {
    kv::Group group = canonical_group({});
    change(group);
    const Result<kv::Layout> layout = kv::Layout::create("model", "", {group});
    return layout.ok() ? "" : layout.error().message;
  };
  EXPECT_THAT(error_of([](kv::Group& group) { group.stage = 1; }), HasSubstr("in stage_layers"));
  EXPECT_THAT(error_of([](kv::Group& group) { group.page_shape = {64}; }), HasSubstr("[4, width]"));
  EXPECT_THAT(error_of([](kv::Group& group) { group.canonical = {6}; }), HasSubstr("a multiple"));
  EXPECT_THAT(error_of([](kv::Group& group) { group.canonical = {4, {3, 2}}; }),
              HasSubstr("stages hold 5"));

  const ShapedEngine engine({.stage_layers = {1, 5}, .page_tokens = 8});
  std::string memory(kKiB, '-');
  const auto pages_error = [&](std::size_t heads, std::size_t tokens, kv::GroupPages group) {
    group.tensors = {{reinterpret_cast<std::byte*>(memory.data()),
                      1,
                      {{1, 0}, {heads, 256}, {tokens, 16}, {16, 1}}}};
    const Result<kv::Pages> pages = kv::Pages::create(engine.layout, {group});
    return pages.ok() ? "" : pages.error().message;
  };
  EXPECT_EQ(pages_error(2, 8, {.shard = 2}), "");
  EXPECT_THAT(pages_error(2, 8, {.shard = 3}), HasSubstr("no shard 4"));
  EXPECT_THAT(pages_error(2, 16, {}), HasSubstr("a multiple of 4 that divides 8"));
  EXPECT_THAT(pages_error(2, 8, {.stage = 1}), HasSubstr("5 layers in stage 1"));
  EXPECT_THAT(pages_error(2, 8, {.saver = 1}), HasSubstr("no saver 1 among 1"));

  // The keys are equal, but the page tables mean something else.
  const TestNode node;
  const ShapedEngine other({});
  EXPECT_THAT(kv::load(node.client, other.prompt, engine.ranks[0].pages, other.transfer(0, 8))
                  .error()
                  .message,
              HasSubstr("different layouts"));
}

}  // namespace
}  // namespace tiffin::test

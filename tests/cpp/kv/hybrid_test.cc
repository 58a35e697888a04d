// Tests layouts that mix kinds of attention, and several ranks that share a store.
#include <latch>

#include "tiffin/model.h"
#include "toy_engine.h"

namespace tiffin::test {
namespace {

using kv::kNoPage;
using ::testing::ElementsAre;
using Table = std::vector<PageId>;

Table table_with_pages(std::size_t blocks, std::initializer_list<PageId> with_pages) {
  Table table(blocks, kNoPage);
  for (const PageId block : with_pages) table[block] = block;
  return table;
}

struct Hybrid {
  Hybrid(const std::vector<kv::Group>& groups, std::size_t length)
      : layout(must(kv::Layout::create("toy", "", groups))),
        tokens(count_from(0, length)),
        prompt(must(kv::Prompt::create(layout, tokens))),
        source(layout, std::vector<std::uint64_t>(groups.size(), length)),
        target(layout, std::vector<std::uint64_t>(groups.size(), length)) {
    for (std::size_t group = 0; group < groups.size(); ++group) {
      const std::uint32_t size = groups[group].block_tokens;
      const std::vector<std::uint64_t> values = ToyPages::values(tokens, group);
      for (std::uint64_t token = 0; token < length; ++token) {
        source.slot(group, count_from(0, (token / size) + 1), token) = values[token + 1];
      }
      all.push_back(count_from(0, length / size));
    }
  }

  std::uint64_t save(const std::vector<Table>& tables) const {
    return must(kv::save(test_node.client, prompt, source.pages(), {tables}));
  }
  std::uint64_t match(const kv::Range& range = {}) const {
    return must(kv::match(test_node.client, prompt, range));
  }
  void remove(std::size_t group, std::size_t block) const {
    const kv::Digest key = prompt.keys(group, 0)[block];
    ASSERT_TRUE(must(test_node.client.with_kind(KeyKind::kBlock).remove({key.data(), key.size()})));
  }

  TestNode test_node;
  kv::Layout layout;
  Tokens tokens;
  kv::Prompt prompt;
  ToyPages source;
  ToyPages target;
  std::vector<Table> all;
};

TEST(Hybrid, AMatchEndsAtTheLastStateThatWasStored) {
  const Hybrid model({toy_group(Attention::kFull, 0, 16), toy_group(Attention::kRecurrent, 0, 64)},
                     1024);
  EXPECT_EQ(model.save({model.all[0], table_with_pages(16, {})}), 0);
  EXPECT_EQ(model.match(), 0);
  EXPECT_EQ(model.save({model.all[0], table_with_pages(16, {7})}), 512);
  EXPECT_EQ(model.match(), 512);
  EXPECT_EQ(model.match({.stop = 511}), 0);
}

TEST(Hybrid, OnlyTheLastWindowIsNeededLeasedAndLoaded) {
  Hybrid model({toy_group(Attention::kFull), toy_group(Attention::kSliding, 9)}, 40);
  EXPECT_EQ(model.save({model.all[0], table_with_pages(10, {8, 9})}), 40);
  EXPECT_EQ(model.match(), 40);
  EXPECT_EQ(model.match({.stop = 39}), 0);

  model.save(model.all);
  const kv::LeasedPrefix leased = must(kv::lease(model.test_node.client, model.prompt, 1h));
  EXPECT_EQ(model.test_node.stat("leased_keys"), 10 + 2);
  EXPECT_EQ(must(kv::load(model.test_node.client, model.prompt, model.target.pages(), {model.all},
                          leased.lease.id())),
            40);
  EXPECT_TRUE(model.target.can_resume(0, model.all[0], model.tokens, 40));
  EXPECT_TRUE(model.target.can_resume(1, model.all[1], model.tokens, 40));
  EXPECT_EQ(model.target.slot(1, model.all[1], 31), ToyPages::kGarbage);
  EXPECT_TRUE(eventually([&] { return model.test_node.stat("leases") == 0; }));
}

TEST(Hybrid, ALoadFallsBackOnlyToAWindowThatHasPages) {
  Hybrid model({toy_group(Attention::kFull), toy_group(Attention::kSliding, 9)}, 40);
  model.save(model.all);
  model.remove(1, 8);
  const auto load = [&](const Table& window) {
    return must(kv::load(model.test_node.client, model.prompt, model.target.pages(),
                         {{model.all[0], window}}));
  };
  EXPECT_EQ(load(table_with_pages(10, {8, 9})), 0);
  EXPECT_EQ(model.target.slot(0, model.all[0], 0), ToyPages::kGarbage);
  EXPECT_EQ(load(model.all[1]), 32);
  EXPECT_TRUE(model.target.can_resume(1, model.all[1], model.tokens, 32));
}

TEST(Hybrid, BlocksBeforeTheStartAreNotRequired) {
  const Hybrid model({toy_group(Attention::kFull), toy_group(Attention::kSliding, 20)}, 40);
  must(kv::save(model.test_node.client, model.prompt, model.source.pages(), {model.all, 32}));
  EXPECT_EQ(model.match(), 0);
  EXPECT_EQ(model.match({.start = 32}), 40);
}

// The expected result is computed token by token, from what each kind of attention reads.
TEST(Hybrid, AMatchIsTheLongestResumablePrefix) {
  constexpr std::size_t kLength = 96;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::vector<kv::Group> groups{toy_group(Attention::kFull, 0, 2),
                                        toy_group(Attention::kSliding, 1 + random.below(20), 3),
                                        toy_group(Attention::kChunked, 1 + random.below(30), 2),
                                        toy_group(Attention::kRecurrent, 0, 6)};
    Hybrid model(groups, kLength);
    model.save(model.all);
    for (std::size_t group = 0; group < groups.size(); ++group) {
      const std::uint32_t size = groups[group].block_tokens;
      for (PageId block = 0; block < model.all[group].size(); ++block) {
        if (!random.one_in(group == 0 ? 100 : 6)) continue;
        model.remove(group, block);
        for (std::uint64_t token = std::uint64_t{block} * size; token < (block + 1UL) * size;
             ++token) {
          model.source.slot(group, count_from(0, block + 1), token) = ToyPages::kGarbage;
        }
      }
    }
    const auto can_resume = [&](ToyPages& pages, std::uint64_t end) {
      return std::ranges::all_of(count_from(0, groups.size()), [&](std::size_t group) {
        return pages.can_resume(group, count_from(0, end / groups[group].block_tokens),
                                model.tokens, end);
      });
    };
    std::uint64_t expected = kLength;
    while (!can_resume(model.source, expected)) expected -= model.layout.alignment();
    ASSERT_EQ(model.match(), expected);
    ASSERT_EQ(
        must(kv::load(model.test_node.client, model.prompt, model.target.pages(), {model.all})),
        expected);
    ASSERT_TRUE(can_resume(model.target, expected));
  }
}

TEST(Hybrid, APlanTransfersSharedPageNumbersOnceForEachGroup) {
  Hybrid model({toy_group(Attention::kFull), toy_group(Attention::kFull)}, 8);
  const Client& client = model.test_node.client;
  EXPECT_THAT(must(kv::save_blocks(client, model.source.pages(),
                                   must(kv::plan_save(model.prompt, {model.all}))))
                  .done,
              ElementsAre(true, true, true, true));
  const Table shared{5, 6};
  const std::vector<kv::Move> moves = must(kv::plan_load(model.prompt, {{shared, shared}}));
  EXPECT_THAT(must(kv::load_blocks(client, model.target.pages(), moves)).done,
              ElementsAre(true, true, true, true));
  EXPECT_TRUE(model.target.can_resume(0, shared, model.tokens, 8));
  EXPECT_TRUE(model.target.can_resume(1, shared, model.tokens, 8));
  EXPECT_EQ(model.test_node.stat("hit_bytes"), 4 * 32);
  model.remove(1, 0);
  EXPECT_THAT(must(kv::load_blocks(client, model.target.pages(), moves)).done,
              ElementsAre(true, false, true, true));
}

TEST(Hybrid, BadGroupsAndTablesAreRefused) {
  const auto error_of = [](const kv::Group& group) {
    return message_of(kv::Layout::create("toy", "", {group}));
  };
  EXPECT_THAT(error_of(toy_group(Attention::kSliding)), HasSubstr("a window of 0"));
  EXPECT_THAT(error_of(toy_group(Attention::kFull, 8)), HasSubstr("a window of 8"));
  kv::Group split = toy_group(Attention::kFull);
  split.context_shards = 2;
  EXPECT_THAT(error_of(split), HasSubstr("2 context shards"));

  const Hybrid model({toy_group(Attention::kFull), toy_group(Attention::kSliding, 9)}, 16);
  EXPECT_THAT(message_of(kv::plan_save(model.prompt, {{table_with_pages(4, {0}), model.all[1]}})),
              HasSubstr("each of its blocks needs a page"));
  EXPECT_THAT(message_of(kv::plan_load(model.prompt, {{model.all[0], table_with_pages(4, {3})}})),
              HasSubstr("has no page"));
}

TEST(Hybrid, AnExtendedPromptHasTheKeysOfTheWhole) {
  const Hybrid model({toy_group(Attention::kFull, 0, 3), toy_group(Attention::kSliding, 9, 8)}, 50);
  const kv::Context context{.salt = "salt", .media = {{"image", 4, 9}}};
  kv::Prompt grown = must(kv::Prompt::create(model.layout, count_from(0, 5), context));
  for (const std::size_t more : {0U, 1U, 1U, 20U, 2U, 21U}) {
    grown = must(grown.extended(count_from(static_cast<kv::Token>(grown.tokens()), more)));
  }
  const kv::Prompt whole = must(kv::Prompt::create(model.layout, model.tokens, context));
  EXPECT_EQ(grown.keys(0, 0), whole.keys(0, 0));
  EXPECT_EQ(grown.keys(1, 0), whole.keys(1, 0));
}

// One rank of a model, with 4 dense pages in each group of its stage.
struct Rank {
  Rank(const kv::Layout& layout, std::uint32_t stage, std::uint32_t rank, std::uint32_t ranks,
       bool filled)
      : memory(layout.groups().size()),
        pages(must(kv::Pages::create(layout, describe(layout, stage, rank, ranks, filled)))) {}

  std::vector<kv::GroupPages> describe(const kv::Layout& layout, std::uint32_t stage,
                                       std::uint32_t rank, std::uint32_t ranks, bool filled) {
    std::vector<kv::GroupPages> groups(memory.size());
    for (std::size_t number = 0; number < groups.size(); ++number) {
      const kv::Group& group = layout.groups()[number];
      if (group.stage != stage) continue;
      groups[number].shard = kv::shard_of(group, rank, ranks);
      const std::size_t bytes = 4 * layout.block_bytes(number);
      memory[number] =
          filled ? pattern(bytes, (number * 100) + groups[number].shard) : std::string(bytes, '-');
      std::vector<Axis> axes;
      auto stride = static_cast<std::ptrdiff_t>(layout.element_bytes(number));
      for (auto length = group.page_shape.rbegin(); length != group.page_shape.rend(); ++length) {
        axes.insert(
            axes.begin(),
            {*length, std::exchange(stride, stride * static_cast<std::ptrdiff_t>(*length))});
      }
      axes.insert(axes.begin(), {4, stride});
      for (std::size_t start = 0; start < bytes; start += bytes / group.layers.size()) {
        groups[number].tensors.push_back({reinterpret_cast<std::byte*>(&memory[number][start]),
                                          layout.element_bytes(number), axes});
      }
    }
    return groups;
  }

  std::vector<std::string> memory;
  kv::Pages pages;
};

kv::Layout sparse_layout(const kv::Deployment& deployment) {
  const kv::Model model = must(kv::Model::from_config(R"({"model_type": "deepseek_v32",
      "num_hidden_layers": 4, "num_attention_heads": 128, "kv_lora_rank": 512, "v_head_dim": 128,
      "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "index_head_dim": 128})"));
  return must(kv::Layout::create("sparse", "", must(kv::groups_of(model, deployment))));
}

TEST(Ranks, SparseAttentionRoundTripsOverStagesAndContextShards) {
  const TestNode test_node(16 * kMiB);
  const kv::Layout layout =
      sparse_layout({.tensor_parallel = 4, .pipeline_parallel = 2, .context_parallel = 2});
  EXPECT_THAT(layout.groups()[0].page_shape, ElementsAre(16, 576));
  EXPECT_THAT(layout.groups()[1].page_shape, ElementsAre(32, 132));
  const kv::Prompt prompt = must(kv::Prompt::create(layout, count_from(0, 128)));
  const kv::Transfer all{std::vector<Table>(4, count_from(0, 4))};
  for (const auto& [stage, rank] :
       {std::pair(0U, 0U), {0U, 1U}, {0U, 2U}, {1U, 0U}, {1U, 2U}, {1U, 3U}}) {
    EXPECT_EQ(must(kv::match(test_node.client, prompt)), 0);
    EXPECT_EQ(
        must(kv::save(test_node.client, prompt, Rank(layout, stage, rank, 4, true).pages, all)),
        128);
  }
  EXPECT_EQ(must(kv::match(test_node.client, prompt)), 128);
  EXPECT_EQ(test_node.stat("objects"), 2 * (2 + 1) * 4);
  for (std::uint32_t rank = 0; rank < 8; ++rank) {
    const Rank fresh(layout, rank / 4, rank % 4, 4, false);
    EXPECT_EQ(must(kv::load(test_node.client, prompt, fresh.pages, all)), 128);
    EXPECT_EQ(fresh.memory, Rank(layout, rank / 4, rank % 4, 4, true).memory);
  }
}

TEST(Ranks, ConcurrentSavesOfAReplicatedBlockStoreOneCopy) {
  const TestNode test_node(16 * kMiB);
  const kv::Layout layout = sparse_layout({.tensor_parallel = 8});
  const kv::Prompt prompt = must(kv::Prompt::create(layout, count_from(0, 64)));
  const kv::Transfer all{{count_from(0, 4), count_from(0, 4)}};
  std::latch ready(8);
  std::vector<std::jthread> ranks;
  for (std::uint32_t rank = 0; rank < 8; ++rank) {
    ranks.emplace_back([&, rank] {
      const Client client = test_node.connect();
      const Rank own(layout, 0, rank, 8, true);
      const Rank fresh(layout, 0, rank, 8, false);
      ready.arrive_and_wait();
      EXPECT_EQ(must(kv::save(client, prompt, own.pages, all)), 64);
      EXPECT_EQ(must(kv::load(client, prompt, fresh.pages, all)), 64);
      EXPECT_EQ(fresh.memory, own.memory);
    });
  }
  ranks.clear();
  EXPECT_EQ(test_node.stat("objects"), 8);
  EXPECT_EQ(test_node.stat("memory_used_bytes"),
            4 * (layout.block_bytes(0) + layout.block_bytes(1)));
}

}  // namespace
}  // namespace tiffin::test

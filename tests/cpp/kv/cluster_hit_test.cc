// Tests what a KV hit in a cluster costs, in rounds of messages and in bytes on the network.
#include <future>

#include "message_proxy.h"
#include "toy_engine.h"

namespace tiffin::test {
namespace {

constexpr std::uint32_t kRanks = 8;
constexpr std::uint32_t kBlockTokens = 16;

// A prompt of one full-attention group, whose blocks are in the pages of the same numbers.
struct Workload {
  Workload(std::uint32_t shards, std::size_t block_count, std::size_t bytes_per_page)
      : blocks(block_count),
        page_bytes(bytes_per_page),
        layout(must(kv::Layout::create(
            "model", "", {{"kv", {0}, "uint8", kBlockTokens, {page_bytes}, "", shards}}))),
        prompt(must(kv::Prompt::create(layout, count_from(0, blocks * kBlockTokens)))),
        transfer{{count_from(0, blocks)}} {}

  std::uint64_t shard_bytes() const { return blocks * page_bytes; }
  std::uint32_t shard_of(std::uint32_t rank) const { return rank % layout.groups()[0].shards; }
  std::string kv_of(std::uint32_t rank) const { return pattern(shard_bytes(), shard_of(rank)); }

  kv::Pages pages_of(std::string& memory, std::uint32_t rank,
                     std::optional<bool> shared = std::nullopt) const {
    const kv::PagedTensor tensor{
        reinterpret_cast<std::byte*>(memory.data()),
        1,
        {{blocks, static_cast<std::ptrdiff_t>(page_bytes)}, {page_bytes, 1}}};
    return must(kv::Pages::create(layout, {{{tensor}, shard_of(rank), shared}}));
  }

  void save(const Client& client) const {
    for (std::uint32_t shard = 0; shard < layout.groups()[0].shards; ++shard) {
      std::string memory = kv_of(shard);
      ASSERT_EQ(must(kv::save(client, prompt, pages_of(memory, shard), transfer)), prompt.tokens());
    }
  }

  void remove(const Client& client) const {
    for (std::uint32_t shard = 0; shard < layout.groups()[0].shards; ++shard) {
      const std::vector<kv::Digest> digests = prompt.keys(0, shard);
      Names keys;
      for (const kv::Digest& digest : digests) keys.emplace_back(digest.data(), digest.size());
      for (const Result<bool>& removed :
           must(client.with_kind(KeyKind::kBlock).remove_many(keys, /*force=*/true)))
        ASSERT_TRUE(must(removed));
    }
  }

  // Runs the plan as one rank, and returns the number of blocks that it loaded. Each must be exact.
  std::size_t load(const Client& client, std::uint32_t rank, const std::string& locations,
                   std::optional<bool> shared = std::nullopt) const {
    std::string memory(shard_bytes(), '-');
    const kv::Moved moved = must(kv::load_blocks(
        client, pages_of(memory, rank, shared), must(kv::plan_load(prompt, transfer)),
        {.leased = true, .locations = must(kv::Locations::decode(locations))}));
    const std::string expected = kv_of(rank);
    std::size_t loaded = 0;
    for (std::size_t at = 0; at < memory.size(); at += page_bytes) {
      if (!moved.done[at / page_bytes]) continue;
      EXPECT_EQ(memory.compare(at, page_bytes, expected, at, page_bytes), 0) << at;
      ++loaded;
    }
    return loaded;
  }

  void load_on_all_ranks(const TestNode& node, const std::string& locations,
                         std::optional<bool> shared = std::nullopt) const {
    std::vector<std::future<std::size_t>> ranks;
    for (std::uint32_t rank = 0; rank < kRanks; ++rank) {
      ranks.push_back(std::async(std::launch::async, [=, this, client = node.connect()] {
        return load(client, rank, locations, shared);
      }));
    }
    for (std::future<std::size_t>& rank : ranks) EXPECT_EQ(rank.get(), blocks);
  }

  std::size_t blocks;
  std::size_t page_bytes;
  kv::Layout layout;
  kv::Prompt prompt;
  kv::Transfer transfer;
};

class ClusterHit : public ::testing::Test {
 protected:
  TestNode& add() {
    return nodes.add(proxy.in_front_of({.memory_bytes = 16 * kMiB, .max_objects = 100'000}));
  }
  kv::LeasedPrefix lease(const Workload& workload) const {
    kv::LeasedPrefix leased = must(kv::lease(reader.client, workload.prompt, 1h));
    EXPECT_EQ(leased.tokens, workload.prompt.tokens());
    return leased;
  }
  std::uint64_t sent_bytes() const { return nodes.total("sent_bytes"); }

  MessageProxy proxy;
  TestCluster nodes{0, 0};
  TestNode& writer = add();
  TestNode& other = add();
  TestNode& reader = add();
};

TEST_F(ClusterHit, A128KPromptOnEightRanksTakesTwoRoundsBeforeBytesFlow) {
  const Workload workload(kRanks, 8192, 64);
  workload.save(writer.client);
  // The hash of the keys decides how many frames the directory nodes get. A lookup of the same keys
  // shows that: it sends those, and then one to the writer for each 4,096 keys.
  constexpr std::size_t kFramesToWriter = 16;
  proxy.start_counting();
  ASSERT_EQ(must(kv::match(reader.client, workload.prompt)), 131'072);
  const std::size_t directory_frames = proxy.requests() - kFramesToWriter;

  proxy.start_counting({directory_frames, kFramesToWriter});
  const kv::LeasedPrefix leased = lease(workload);
  const std::string locations = leased.locations.encode();
  workload.load_on_all_ranks(reader, locations);
  EXPECT_EQ(proxy.rounds_before_payload(), 2);
  EXPECT_EQ(proxy.requests(), directory_frames + kFramesToWriter);
  EXPECT_EQ(writer.stat("leased_keys"), 65'536);
  EXPECT_LT(locations.size(), 400);
  EXPECT_EQ(sent_bytes(), kRanks * workload.shard_bytes());
  EXPECT_EQ(reader.stat("objects"), 0);
}

TEST_F(ClusterHit, EveryWayToLoadTakesAtMostThreeRounds) {
  using Load = std::function<std::uint64_t(const Workload&, const kv::Pages&)>;
  std::vector<kv::LeasedPrefix> leases;  // Kept, because their releases are requests too.
  const auto load_plan = [&](const Workload& workload, const kv::Pages& pages, bool has_locations) {
    const kv::LeasedPrefix& leased = leases.emplace_back(lease(workload));
    const kv::LoadOptions options{true, {}, has_locations ? leased.locations : kv::Locations()};
    const auto moves = must(kv::plan_load(workload.prompt, workload.transfer));
    return must(kv::load_blocks(reader.client, pages, moves, options)).bytes / 64 * kBlockTokens;
  };
  const auto load_leased = [&](const Workload& workload, const kv::Pages& pages,
                               bool has_locations) {
    const kv::LeasedPrefix& leased = leases.emplace_back(lease(workload));
    return must(kv::load(reader.client, workload.prompt, pages, workload.transfer,
                         leased.lease.id(), has_locations ? leased.locations : kv::Locations(),
                         {}));
  };
  const Load load_unleased = [&](const Workload& workload, const kv::Pages& pages) {
    return must(kv::load(reader.client, workload.prompt, pages, workload.transfer));
  };
  using namespace std::placeholders;
  struct Case {
    std::uint32_t shards;
    Load load;
    // A directory lookup or a claim goes to two nodes, and a lease or a check to the writer.
    std::deque<std::size_t> rounds;
  };
  const std::vector<Case> cases{{1, std::bind(load_plan, _1, _2, true), {2, 1, 2}},
                                {2, std::bind(load_plan, _1, _2, false), {2, 1, 2}},
                                {3, load_unleased, {2, 1}},
                                {4, std::bind(load_leased, _1, _2, true), {2, 1}},
                                {5, std::bind(load_leased, _1, _2, false), {2, 1, 2}}};
  for (const auto& [shards, load, rounds] : cases) {
    const Workload workload(shards, 256, 64);
    workload.save(writer.client);
    const std::uint64_t leased_keys = writer.stat("leased_keys");
    std::string memory(workload.shard_bytes(), '-');
    proxy.start_counting(rounds);
    EXPECT_EQ(load(workload, workload.pages_of(memory, 0)), workload.prompt.tokens()) << shards;
    EXPECT_EQ(proxy.rounds_before_payload(), rounds.size()) << shards;
    EXPECT_TRUE(memory == workload.kv_of(0)) << shards;
    if (shards < 4) continue;
    // load() ends the lease for its own shard, with a request that the next case must not count.
    ASSERT_TRUE(eventually(
        [&] { return writer.stat("leased_keys") == leased_keys + ((shards - 1) * 256UL); }));
    must(leases.back().lease.release());
  }
}

TEST_F(ClusterHit, BlocksThatAllRanksNeedCrossTheNetworkOnce) {
  const Workload workload(1, 512, 16 * kKiB);
  workload.save(writer.client);
  const kv::LeasedPrefix leased = lease(workload);
  // A node in use is full, so it must evict for the copies.
  const Client filler = must(reader.client.in_namespace("filler"));
  for (std::uint64_t key = 0; key < 56; ++key)
    put(filler, std::to_string(key), pattern(256 * kKiB, key));
  workload.load_on_all_ranks(reader, leased.locations.encode());
  EXPECT_EQ(sent_bytes(), workload.shard_bytes());
  EXPECT_GT(reader.stat("evictions"), 0);
  must(filler.invalidate());
  EXPECT_EQ(reader.stat("borrowed_blocks"), workload.blocks);
  // The same holds on a second host of the engine, and for a plan without locations.
  workload.load_on_all_ranks(other, "");
  EXPECT_EQ(sent_bytes(), 2 * workload.shard_bytes());
  // The copies are ordinary replicas, which a removal finds.
  workload.remove(writer.client);
  EXPECT_EQ(nodes.total("objects"), 0);
}

TEST_F(ClusterHit, HeadsThatSomeRanksShareCrossTheNetworkOnce) {
  const Workload workload(2, 128, 16 * kKiB);
  workload.save(writer.client);
  workload.load_on_all_ranks(reader, lease(workload).locations.encode(), /*shared=*/true);
  EXPECT_EQ(sent_bytes(), 2 * workload.shard_bytes());
}

TEST_F(ClusterHit, RanksReadDirectlyWhatDoesNotFitInTheirNode) {
  const Workload workload(1, 128, 16 * kKiB);
  workload.save(writer.client);
  const kv::LeasedPrefix leased = lease(workload);
  auto occupied = must(reader.client.reserve("occupied", 16 * kMiB));
  workload.load_on_all_ranks(reader, leased.locations.encode());
  EXPECT_EQ(sent_bytes(), kRanks * workload.shard_bytes());
  EXPECT_EQ(reader.stat("objects"), 0);

  occupied.reset();
  occupied = must(reader.client.reserve("occupied", 15 * kMiB));
  workload.load_on_all_ranks(reader, leased.locations.encode());
  EXPECT_GT(reader.stat("objects"), 0);
  EXPECT_LT(sent_bytes(), 2UL * kRanks * workload.shard_bytes());
}

TEST_F(ClusterHit, StaleLocationsFallBackToALookup) {
  const Workload workload(1, 64, 16 * kKiB);
  workload.save(writer.client);
  const std::string locations = lease(workload).locations.encode();
  workload.remove(writer.client);
  EXPECT_EQ(workload.load(reader.client, 0, locations), 0);
  workload.save(other.client);
  EXPECT_EQ(workload.load(reader.client, 0, locations, /*shared=*/false), workload.blocks);
  const Client on_network =
      must(Client::connect(reader.node.network_address(), {.timeout = 60s, .plaintext = true}));
  EXPECT_EQ(workload.load(on_network, 0, locations), workload.blocks);
  EXPECT_EQ(sent_bytes(), 2 * workload.shard_bytes());
  workload.load_on_all_ranks(reader, locations);
  EXPECT_EQ(sent_bytes(), 3 * workload.shard_bytes());
  EXPECT_EQ(reader.stat("reserved_bytes"), 0);
}

TEST_F(ClusterHit, ACopyInFlightSurvivesNeitherARemovalNorAnInvalidation) {
  const Workload workload(1, 8, 1024);
  for (const bool invalidates : {false, true}) {
    workload.save(writer.client);
    const std::string locations = lease(workload).locations.encode();
    proxy.hold_payloads();
    auto rank =
        std::async(std::launch::async, [&] { return workload.load(reader.client, 0, locations); });
    EXPECT_TRUE(eventually([&] { return proxy.held_payloads() == 1; }));
    if (invalidates) {
      must(other.client.invalidate());
    } else {
      workload.remove(other.client);
    }
    proxy.release_payloads();
    EXPECT_EQ(rank.get(), 0) << invalidates;
    EXPECT_EQ(nodes.total("objects"), 0) << invalidates;
    EXPECT_TRUE(eventually([&] { return nodes.total("cluster_records") == 0; })) << invalidates;
  }
}

TEST_F(ClusterHit, AHybridLayoutLeasesOnlyTheBlocksThatItsHitNeeds) {
  const std::vector<kv::Group> groups{toy_group(Attention::kSliding, 9),
                                      toy_group(Attention::kFull)};
  const kv::Layout layout = must(kv::Layout::create("toy", "", groups));
  const ToyPages memory(layout, {10, 10});
  const kv::Prompt saved = must(kv::Prompt::create(layout, count_from(0, 40)));
  must(kv::save(writer.client, saved, memory.pages(), {{count_from(0, 10), count_from(0, 10)}}));
  const kv::Prompt longer = must(saved.extended(count_from(40, 20)));

  EXPECT_EQ(must(kv::lease(reader.client, longer, 1h, {.min_tokens = 44})).tokens, 0);
  EXPECT_EQ(reader.stat("hits") + reader.stat("misses"), 0);
  proxy.start_counting();
  const kv::LeasedPrefix leased = must(kv::lease(reader.client, longer, 1h, {.min_tokens = 40}));
  EXPECT_EQ(leased.tokens, 40);
  EXPECT_LE(proxy.requests(), 3);
  EXPECT_EQ(writer.stat("leased_keys"), 10 + 2);
  EXPECT_EQ(reader.stat("remote_hits"), 10 + 2);
}

TEST_F(ClusterHit, ABlockManagerLoadsFromAnotherNode) {
  const std::vector<kv::Group> groups{toy_group(Attention::kFull)};
  const kv::Budget budget{8UL * 4 * sizeof(std::uint64_t)};
  ToyEngine first(groups, budget, {.store_timeout = 60s}, writer.client);
  first.serve(count_from(0, 25));
  first.serve(count_from(100, 32));
  ToyEngine second(groups, budget, {.store_timeout = 60s}, reader.client);
  EXPECT_EQ(second.serve(count_from(0, 25)), 24);
}

TEST(Locations, RejectsCorruptBytes) {
  EXPECT_THAT(message_of(kv::Locations::decode("locations")), HasSubstr("corrupt"));
}

}  // namespace
}  // namespace tiffin::test

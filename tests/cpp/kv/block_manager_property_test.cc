// Runs seeded random sequences of block manager calls on random layouts. Each step verifies all the
// KV that it reads.
#include <set>

#include "toy_engine.h"

namespace tiffin::test {
namespace {

std::vector<kv::Group> random_groups(Random& random) {
  std::vector<kv::Group> groups;
  while (groups.empty() || (groups.size() < 4 && !random.one_in(3))) {
    const auto attention = static_cast<Attention>(random.below(4));
    const bool windowed = attention == Attention::kSliding || attention == Attention::kChunked;
    groups.push_back(
        toy_group(attention, windowed ? 1 + random.below(14) : 0, random.one_in(3) ? 2 : 4));
    if (random.one_in(5)) groups.push_back(groups.back());
  }
  return groups;
}

class Scenario {
 public:
  Scenario(std::uint64_t seed, const std::optional<Client>& store)
      : random_(seed),
        store_(store),
        engine_(random_groups(random_),
                {.memory_bytes = 600 + random_.below(1200),
                 .max_tokens = 60,
                 .typical_tokens = 20,
                 .extra_tokens = random_.below(3),
                 .draft_tokens = random_.below(4)},
                {.partial_reuse = !random_.one_in(4), .max_events = 1 << 20, .store_timeout = 60s},
                store) {}

  void run(unsigned actions) {
    for (unsigned action = 0; action < actions && !::testing::Test::HasFailure(); ++action) {
      act();
      check_pages();
      check_events();
    }
    while (!engine_.tokens.empty()) engine_.free(engine_.tokens.begin()->first);
    check_pages();
  }

  const kv::ManagerStats& stats() const { return engine_.manager.stats(); }
  unsigned rejections = 0;

 private:
  // Most tokens are equal, so that prompts share prefixes of every length.
  Tokens random_tokens(std::size_t count) {
    Tokens tokens(count);
    for (kv::Token& token : tokens) token = random_.one_in(12) ? 1 : 0;
    return tokens;
  }

  void act() {
    const std::size_t choice = random_.below(12);
    if (choice == 0 && !store_) return check_fits_and_demand();
    if (choice == 0 && random_.one_in(10)) must(store_.value().invalidate());
    if (engine_.tokens.empty() || choice < 3) return add();
    const auto position = static_cast<std::ptrdiff_t>(random_.below(engine_.tokens.size()));
    const SequenceId id = std::next(engine_.tokens.begin(), position)->first;
    if (choice < 5) return engine_.free(id);
    const kv::SequenceInfo info = engine_.info(id);
    if (!info.loading && info.start == info.stop) {
      if (choice == 5 && engine_.tokens.size() < 8) return static_cast<void>(engine_.fork(id));
      if (choice == 6) return rewind_if_allowed(id);
    }
    step(id);
  }

  void add() {
    const Tokens prompt =
        random_tokens(1 + random_.below(std::min<std::uint64_t>(30, engine_.pools.max_tokens())));
    kv::Request request{.prompt = prompt,
                        .max_new_tokens = random_.below(8),
                        .max_step_tokens = 1 + random_.below(40)};
    if (random_.one_in(4))
      request.retention = {{static_cast<unsigned>(random_.below(101)), random_.below(9)}};
    const bool fits = must(engine_.manager.fits(request));
    const Result<SequenceId> id = engine_.manager.add(request);
    ASSERT_EQ(fits, id.ok()) << message_of(id);
    if (id.ok()) engine_.tokens[*id] = prompt;
  }

  void rewind_if_allowed(SequenceId id) {
    const std::uint64_t count = random_.below(std::min<std::size_t>(7, engine_.tokens[id].size()));
    if (engine_.manager.rewind(id, count).ok())
      engine_.tokens[id].resize(engine_.tokens[id].size() - count);
  }

  void step(SequenceId id) {
    const std::size_t length = engine_.tokens[id].size();
    const bool decodes = engine_.info(id).start == length;
    if (decodes && length >= engine_.pools.max_tokens()) return engine_.free(id);
    const std::size_t drafts = decodes ? random_.below(engine_.pools.draft_tokens() + 1) : 0;
    const std::vector<std::uint64_t> before = engine_.manager.free_pages();
    if (!engine_.grow(id, random_tokens(decodes ? 1 + drafts : 0), 1 + random_.below(20))) {
      EXPECT_TRUE(store_ || engine_.manager.free_pages() == before);
      EXPECT_EQ(engine_.info(id).tokens, length);
      return;
    }
    check_pages();
    if (random_.one_in(8)) return;
    const std::size_t rejected = random_.below(drafts + 1);
    engine_.forward(id, rejected);
    if (random_.one_in(20)) return engine_.free(id);
    engine_.rewind(id, rejected);
    must(engine_.manager.advance(id));
  }

  // Admits a request for its prompt alone. It must be able to generate all its new tokens exactly
  // if fits() predicted so, and its peak page use must then equal demand().
  void check_fits_and_demand() {
    const std::uint64_t longest = engine_.pools.max_tokens();
    const Tokens prompt = random_tokens(1 + random_.below(std::min<std::uint64_t>(20, longest)));
    const std::uint64_t new_tokens = random_.below(longest - prompt.size() + 1);
    if (!must(engine_.manager.fits({prompt}))) return;
    const bool fits = must(engine_.manager.fits({prompt, new_tokens}));
    const std::vector<std::uint64_t> demand = must(engine_.manager.demand({prompt, new_tokens}));
    const std::vector<std::uint64_t> before = engine_.manager.free_pages();

    std::vector<std::uint64_t> peak(before.size());
    const SequenceId id = engine_.add(prompt, {.max_step_tokens = 1});
    bool succeeded = true;
    for (std::uint64_t next = engine_.info(id).start; next < prompt.size() + new_tokens; ++next) {
      const std::size_t drafts = next < prompt.size() ? 0 : engine_.pools.draft_tokens();
      succeeded = engine_.grow(id, random_tokens(next < prompt.size() ? 0 : 1 + drafts), 1);
      if (!succeeded) break;
      for (std::size_t pool = 0; pool < peak.size(); ++pool) {
        peak[pool] = std::max(peak[pool], before[pool] - engine_.manager.free_pages()[pool]);
      }
      engine_.forward(id, drafts);
      engine_.rewind(id, drafts);
      must(engine_.manager.advance(id));
    }
    engine_.free(id);
    EXPECT_EQ(fits, succeeded);
    EXPECT_TRUE(!fits || peak == demand);
    rejections += fits ? 0 : 1;
  }

  // Checks that every page is free or in a table, and that no page that a step writes is shared.
  void check_pages() {
    std::map<SequenceId, kv::SequenceInfo> steps;
    // info() may finish a load, which changes tables and evicts blocks, so call it first.
    for (const auto& [id, tokens] : engine_.tokens) steps[id] = engine_.info(id);
    for (std::size_t number = 0; number < engine_.pools.pools().size(); ++number) {
      const kv::Pool& pool = engine_.pools.pools()[number];
      std::map<PageId, unsigned> ref_counts;
      std::vector<PageId> written;
      for (const auto& [id, step] : steps) {
        const std::vector<PageId> table = engine_.table(id, pool.groups[0]);
        for (std::size_t block = 0; block < table.size(); ++block) {
          if (table[block] == kv::kNoPage) continue;
          ++ref_counts[table[block]];
          if (step.start < step.stop && block >= step.start / pool.block_tokens)
            written.push_back(table[block]);
        }
      }
      ASSERT_EQ(ref_counts.size() + engine_.manager.free_pages()[number], pool.pages);
      for (const PageId page : written) ASSERT_EQ(ref_counts[page], 1);
    }
  }

  void check_events() {
    for (const kv::BlockEvent& event : engine_.manager.take_events()) {
      const bool stored = event.kind == kv::BlockEvent::Kind::kStored;
      ASSERT_TRUE(stored ? stored_keys_.insert(event.key).second
                         : stored_keys_.erase(event.key) == 1);
    }
  }

  Random random_;
  std::optional<Client> store_;
  ToyEngine engine_;
  std::set<kv::Digest> stored_keys_;
};

TEST(BlockManagerProperties, NoPageLeaksOrHasTwoWritersAndFitsIsExact) {
  std::uint64_t reused = 0;
  unsigned rejections = 0;
  for (std::uint64_t seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Scenario scenario(seed, std::nullopt);
    EXPECT_NO_THROW(scenario.run(200));
    reused += scenario.stats().reused_tokens;
    rejections += scenario.rejections;
  }
  EXPECT_GT(reused, 10'000);
  EXPECT_GT(rejections, 50);
}

TEST(BlockManagerProperties, InvariantsHoldWithAStoreThatLosesBlocks) {
  std::uint64_t loaded = 0;
  for (std::uint64_t seed = 0; seed < 80 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const TestNode test_node(seed % 2 == 0 ? 4 * kKiB : kMiB);
    Scenario scenario(seed, test_node.client);
    EXPECT_NO_THROW(scenario.run(250));
    loaded += scenario.stats().loaded_tokens;
    EXPECT_EQ(scenario.stats().store_errors, 0);
  }
  EXPECT_GT(loaded, 500);
}

}  // namespace
}  // namespace tiffin::test

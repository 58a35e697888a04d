// Runs seeded random operations on a node, and compares the results with a plain map.
#include <deque>
#include <map>

#include "support.h"

namespace tiffin::test {
namespace {

// With enough capacity the store must equal the map. With too little, an object that has no pin or
// lease may also be missing, but it is never stale.
class Simulation {
 public:
  Simulation(std::uint64_t seed, bool is_undersized, const std::vector<DiskOptions>& disks = {})
      : random_(seed),
        is_undersized_(is_undersized),
        has_disk_(!disks.empty()),
        test_node_({.memory_bytes = is_undersized ? 256 * kKiB : (disks.empty() ? 32 * kMiB : kMiB),
                    .disks = disks}) {
    for (const Client& client : {test_node_.client, test_node_.connect()}) {
      for (const char* namespace_name : {"", "other"})
        clients_.push_back(must(client.in_namespace(namespace_name)));
    }
  }

  void step() {
    const std::size_t chosen = random_.below(clients_.size());
    client_ = &clients_[chosen];
    model_ = &namespaces_[chosen % 2];
    const std::size_t number = random_.below(40);
    const std::string key = std::to_string(number) + std::string(number % 5 * 20, 'k');
    forget_if_evicted(key);
    switch (random_.below(12)) {
      case 0:
      case 1:
      case 2:
      case 3:
        write(key);
        break;
      case 4:
      case 5:
        read(key);
        break;
      case 6:
        remove(key);
        break;
      case 7:
        open_view(key);
        break;
      case 8:
        take_lease(key);
        break;
      case 9:
        repin(key);
        break;
      case 10:
        release_oldest();
        break;
      default:
        if (random_.one_in(30)) invalidate();
        if (has_disk_) must(client_->demote(Names{key}));
    }
  }

  void finish() {
    while (!views_.empty() || !leases_.empty()) release_oldest();
    if (has_disk_) {
      EXPECT_GT(test_node_.stat("promotions"), 0);
    }
    if (is_undersized_) {
      EXPECT_GT(test_node_.stat("evictions"), 0);
      EXPECT_GT(test_node_.stat("compacted_bytes"), 0);
    } else {
      EXPECT_EQ(test_node_.stat("objects"), namespaces_[0].size() + namespaces_[1].size());
    }
    for (const Client& client : clients_) must(client.invalidate());
    for (const char* name :
         {"memory_used_bytes", "reserved_bytes", "retired_bytes", "leased_keys", "disk_used_bytes",
          "disk_objects", "disk_backlog_bytes", "disk_errors", "hard_pinned_objects",
          "soft_pinned_objects", "soft_pinned_bytes", "namespaces"}) {
      EXPECT_TRUE(eventually([&] { return test_node_.stat(name) == 0; })) << name;
    }
  }

 private:
  struct Expected {
    std::string value;
    Pin pin = Pin::kNone;
    std::shared_ptr<int> leases = std::make_shared<int>(0);
  };

  Expected* expected(const std::string& key) {
    const auto found = model_->find(key);
    return found != model_->end() ? &found->second : nullptr;
  }

  Pin any_pin() { return random_.one_in(4) ? static_cast<Pin>(random_.below(3)) : Pin::kNone; }

  void forget_if_evicted(const std::string& key) {
    const Expected* known = expected(key);
    const bool evictable =
        is_undersized_ && known != nullptr && known->pin != Pin::kHard && *known->leases == 0;
    if (evictable && !must(client_->exists(key))) model_->erase(key);
    ASSERT_EQ(must(client_->exists(key)), model_->contains(key)) << key;
  }

  void write(const std::string& key) {
    const std::string value = pattern(1 + random_.below(64UL << random_.below(11)), ++writes_);
    const PutOptions options{
        .pin = any_pin(), .overwrite = random_.one_in(2), .wait_for_room = false};
    const Result<bool> stored = client_->put(key, source_of(value), options);
    if (is_undersized_ && code_of(stored) == Code::kStoreFull) return;
    ASSERT_EQ(must(stored), options.overwrite || !model_->contains(key));
    if (!*stored) return;
    (*model_)[key].value = value;
    (*model_)[key].pin = options.pin;
  }

  void read(const std::string& key) {
    const Expected* known = expected(key);
    std::string buffer(64 * kKiB, '-');
    const auto length = must(client_->get_into(key, target_of(buffer)));
    ASSERT_EQ(length.has_value(), known != nullptr);
    ASSERT_TRUE(known == nullptr || buffer.substr(0, length.value_or(0)) == known->value);
  }

  void remove(const std::string& key) {
    const bool force = random_.one_in(2);
    const Expected* known = expected(key);
    const Result<bool> removed = client_->remove(key, force);
    if (known != nullptr && *known->leases > 0 && !force) {
      ASSERT_EQ(code_of(removed), Code::kLeased);
    } else {
      ASSERT_EQ(must(removed), model_->erase(key) == 1);
    }
  }

  void open_view(const std::string& key) {
    std::optional<View> view = must(client_->view(key));
    ASSERT_EQ(view.has_value(), model_->contains(key));
    if (view) views_.emplace_back(std::move(*view), expected(key)->value);
  }

  void take_lease(const std::string& key) {
    Lease lease = must(client_->lease(Names{key}, 1h));
    ASSERT_EQ(lease.held()[0], model_->contains(key));
    if (!lease.held()[0]) return;
    ++*expected(key)->leases;
    leases_.emplace_back(std::move(lease), expected(key)->leases);
  }

  void repin(const std::string& key) {
    const Pin pin = any_pin();
    ASSERT_EQ(must(must(client_->pin_many(Names{key}, pin))[0]), model_->contains(key));
    if (Expected* known = expected(key)) known->pin = pin;
  }

  void release_oldest() {
    if (!views_.empty()) {
      EXPECT_TRUE(text_of(views_.front().first.bytes()) == views_.front().second);
      views_.pop_front();
    }
    if (!leases_.empty()) {
      must(leases_.front().first.release());
      --*leases_.front().second;
      leases_.pop_front();
    }
  }

  void invalidate() {
    must(client_->invalidate());
    model_->clear();
  }

  Random random_;
  bool is_undersized_;
  bool has_disk_;
  TestNode test_node_;
  std::vector<Client> clients_;
  std::array<std::map<std::string, Expected>, 2> namespaces_;
  const Client* client_ = nullptr;
  std::map<std::string, Expected>* model_ = nullptr;
  std::deque<std::pair<View, std::string>> views_;
  std::deque<std::pair<Lease, std::shared_ptr<int>>> leases_;
  std::uint64_t writes_ = 0;
};

TEST(Model, RandomOperationsAgreeWithAMap) {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    Simulation simulation(seed, seed % 3 != 0);
    for (int step = 0; step < 4000; ++step) {
      simulation.step();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", step " << step;
    }
    simulation.finish();
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
  }
}

TEST(Model, RandomOperationsOverTwoTiersAgreeWithAMap) {
  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    const TemporaryFolder folder;
    Simulation simulation(seed, false, {{folder.path(), 16 * kMiB, 0, static_cast<DiskIo>(seed)}});
    for (int step = 0; step < 3000; ++step) {
      simulation.step();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", step " << step;
    }
    simulation.finish();
  }
}

// Blocks form a ternary tree, and are stored as paths from its root.
TEST(Model, NoBlockOutlivesItsParent) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    Random random(seed);
    const TemporaryFolder folder;
    NodeOptions options{.memory_bytes = 128 * kKiB, .max_objects = seed % 2 * 64};
    if (seed >= 4) options.disks = {{folder.path(), kMiB}};
    const TestNode test_node(options);
    const Client blocks = test_node.client.with_kind(KeyKind::kBlock);
    for (int step = 0; step < 400; ++step) {
      PutBatch path;
      for (std::string key; key.empty() || !random.one_in(8);) {
        const std::string parent = key;
        key += static_cast<char>('a' + random.below(3));
        const std::size_t digest = std::hash<std::string>()(key);
        path.add(key, pattern(1 + (digest % (8 * kKiB)), digest), parent);
      }
      must(blocks.put_many(path.items(),
                           {.pin = static_cast<Pin>(random.below(2)), .wait_for_room = false}));
      static_cast<void>(
          test_node.client.flush());  // Eviction from the disk must not race the listing.
      const std::vector<ObjectInfo> stored = must(blocks.list("", 1000));
      for (const ObjectInfo& block : stored) {
        const std::string parent = block.key.substr(0, block.key.size() - 1);
        ASSERT_TRUE(parent.empty() || must(blocks.exists(parent)))
            << "seed " << seed << ", " << block.key;
      }
      const ObjectInfo& block = stored[random.below(stored.size())];
      ASSERT_TRUE(get(blocks, block.key) ==
                  pattern(block.size, std::hash<std::string>()(block.key)));
    }
    EXPECT_GT(test_node.stat("evictions"), 100);
    EXPECT_TRUE(
        put(test_node.client, "everything", pattern(128 * kKiB, 0), {.wait_for_room = false}));
  }
}

}  // namespace
}  // namespace tiffin::test

// Tests that a subscriber which applies the event stream ends up with the node's exact contents.
#include <set>

#include "test_disk_node.h"

namespace tiffin::test {
namespace {

class Mirror {
 public:
  // Reads and applies one batch. Returns false once there are no more events.
  bool read_batch(const Client& client) {
    const EventBatch batch = must(client.events(cursor_, {.resync = true}));
    for (const Event& event : batch.events) apply(event);
    cursor_ = batch.next;
    return !batch.events.empty() || cursor_.listing != 0;
  }

  std::set<std::tuple<std::string, std::string, std::string, std::uint64_t>> copies;
  std::size_t changes_while_listing = 0;

 private:
  void apply(const Event& event) {
    const std::tuple copy{event.space, event.key, event.tier, event.size};
    if (event.type == EventType::kStored) copies.insert(copy);
    if (event.type == EventType::kRemoved) copies.erase(copy);
    if (event.type == EventType::kCleared)
      std::erase_if(copies, [&](const auto& held) { return std::get<0>(held) == event.space; });
    if (event.type == EventType::kGap) copies.clear();
    if (cursor_.listing != 0 && event.type == EventType::kRemoved) ++changes_while_listing;
  }

  EventCursor cursor_;
};

TEST(Events, AListingDuringChangesGivesTheExactContents) {
  TestDiskNode test_node(4 * kMiB);
  const std::vector<std::string> names{"", "rarely-kept"};
  Random random(1);
  const auto change = [&] {
    const bool in_second = random.one_in(4);
    const Client ns = must(test_node.client().in_namespace(names[in_second ? 1 : 0]));
    PutBatch puts;
    for (int count = 0; count < 200; ++count)
      puts.add(std::to_string(random.below(20'000)), pattern(1 + random.below(900), 0));
    must(ns.put_many(puts.items(), {.overwrite = true}));
    must(ns.remove(std::to_string(random.below(20'000))));
    for (int count = 0; count < 10; ++count) get(ns, std::to_string(random.below(20'000)));
    if (in_second && random.one_in(4)) must(ns.invalidate());
  };
  for (int round = 0; round < 60; ++round) change();

  std::vector<Mirror> mirrors(4);
  for (std::size_t round = 0; round < 40; ++round) {
    for (std::size_t i = 0; i <= round / 10; ++i) mirrors[i].read_batch(test_node.client());
    change();
  }
  must(test_node.client().flush());
  EXPECT_GT(test_node->stat("evictions"), 0);
  EXPECT_GT(test_node->stat("promotions"), 0);

  std::set<std::pair<std::string, std::string>> stored;
  for (const std::string& name : names) {
    for (const ObjectInfo& object :
         must(must(test_node.client().in_namespace(name)).list("", SIZE_MAX)))
      stored.emplace(name, object.key);
  }
  std::map<std::string, std::uint64_t> tier_bytes;
  for (const NamespaceInfo& ns : must(test_node.client().namespaces())) {
    tier_bytes["memory"] += ns.memory_bytes;
    tier_bytes["disk"] += ns.disk_bytes;
  }
  for (Mirror& mirror : mirrors) {
    while (mirror.read_batch(test_node.client())) {
    }
    EXPECT_GT(mirror.changes_while_listing, 0);
    std::set<std::pair<std::string, std::string>> keys;
    std::map<std::string, std::uint64_t> bytes;
    for (const auto& [ns, key, tier, size] : mirror.copies) {
      keys.emplace(ns, key);
      bytes[tier] += size;
    }
    EXPECT_TRUE(keys == stored);
    EXPECT_EQ(bytes, tier_bytes);
  }
}

TEST(Events, AnyCursorIsAccepted) {
  const TestNode test_node;
  put(test_node.client, "key", "value");
  const EventCursor now = must(test_node.client.events({})).next;
  const auto first_after = [&](const EventCursor& cursor) {
    return must(test_node.client.events(cursor)).events.at(0).type;
  };
  EXPECT_EQ(first_after({now.epoch, 0}), EventType::kGap);  // No events were logged before.
  EXPECT_EQ(first_after({now.epoch, UINT64_MAX}), EventType::kGap);
  EXPECT_EQ(first_after({now.epoch, now.sequence, UINT32_MAX}), EventType::kSynced);
}

}  // namespace
}  // namespace tiffin::test

// Tests that a subscriber which applies the event stream ends up with the node's exact contents.
#include <set>

#include "disk_rig.h"

namespace tiffin::test {
namespace {

class Mirror {
 public:
  // Reads and applies one batch. Returns false once there are no more events.
  bool follow(const Client& client) {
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
  DiskRig rig(4 * kMiB);
  const std::vector<std::string> names{"", "rarely-kept"};
  Random random(1);
  const auto change = [&] {
    const bool in_second = random.one_in(4);
    const Client space = must(rig.client().in_namespace(names[in_second ? 1 : 0]));
    Puts puts;
    for (int count = 0; count < 200; ++count)
      puts.add(std::to_string(random.below(20'000)), pattern(1 + random.below(900), 0));
    must(space.put_many(puts.items(), {.overwrite = true}));
    must(space.remove(std::to_string(random.below(20'000))));
    for (int count = 0; count < 10; ++count) get(space, std::to_string(random.below(20'000)));
    if (in_second && random.one_in(4)) must(space.invalidate());
  };
  for (int round = 0; round < 60; ++round) change();

  std::vector<Mirror> mirrors(4);
  for (std::size_t round = 0; round < 40; ++round) {
    for (std::size_t at = 0; at <= round / 10; ++at) mirrors[at].follow(rig.client());
    change();
  }
  must(rig.client().flush());
  EXPECT_GT(rig->stat("evictions"), 0);
  EXPECT_GT(rig->stat("promotions"), 0);

  std::set<std::pair<std::string, std::string>> stored;
  for (const std::string& name : names) {
    for (const ObjectInfo& object : must(must(rig.client().in_namespace(name)).list("", SIZE_MAX)))
      stored.emplace(name, object.key);
  }
  std::map<std::string, std::uint64_t> tier_bytes;
  for (const NamespaceInfo& space : must(rig.client().namespaces())) {
    tier_bytes["memory"] += space.memory_bytes;
    tier_bytes["disk"] += space.disk_bytes;
  }
  for (Mirror& mirror : mirrors) {
    while (mirror.follow(rig.client())) {
    }
    EXPECT_GT(mirror.changes_while_listing, 0);
    std::set<std::pair<std::string, std::string>> keys;
    std::map<std::string, std::uint64_t> bytes;
    for (const auto& [space, key, tier, size] : mirror.copies) {
      keys.emplace(space, key);
      bytes[tier] += size;
    }
    EXPECT_TRUE(keys == stored);
    EXPECT_EQ(bytes, tier_bytes);
  }
}

TEST(Events, AnyCursorIsAccepted) {
  const Rig rig;
  put(rig.client, "key", "value");
  const EventCursor now = must(rig.client.events({})).next;
  const auto first_after = [&](const EventCursor& cursor) {
    return must(rig.client.events(cursor)).events.at(0).type;
  };
  EXPECT_EQ(first_after({now.epoch, 0}), EventType::kGap);  // No events were logged before.
  EXPECT_EQ(first_after({now.epoch, UINT64_MAX}), EventType::kGap);
  EXPECT_EQ(first_after({now.epoch, now.sequence, UINT32_MAX}), EventType::kSynced);
}

}  // namespace
}  // namespace tiffin::test

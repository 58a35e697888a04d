// The disk tier on a simulated drive: loss of power, failing I/O and stalls.
#include <set>

#include "disk_rig.h"
#include "simulated_disk.h"

namespace tiffin::test {
namespace {

using disk::Direction;

// Knows, for each key, the one value that it may have, and whether it must.
class PowerCuts {
 public:
  explicit PowerCuts(std::uint64_t seed)
      : random_(seed),
        tight_(seed % 2 == 1),
        rig_(tight_ ? kMiB : 8 * kMiB, DiskIo::kAuto, 2, disk_.get()) {}

  void round() {
    for (std::size_t steps = random_.below(150); steps > 0; --steps) step();
    std::this_thread::sleep_for(random_.below(3) * 3ms);
    std::unique_ptr<SimulatedDisk> after = disk_->lose_power(random_);
    rig_.stop();
    disk_ = std::move(after);
    rig_.options.file_system = disk_.get();
    rig_.restart();
    verify();
  }

  std::uint64_t kept = 0;
  std::uint64_t lost = 0;

 private:
  using Key = std::pair<std::string, std::string>;
  struct Expected {
    std::string value;
    bool pinned = false;
    bool flushed = false;
    std::uint64_t group = 0;
  };

  Client client(const std::string& space) const { return must(rig_.client().in_namespace(space)); }

  void step() {
    const std::string space = random_.one_in(3) ? "other" : "";
    const std::size_t number = random_.below(120);
    const Key key{space, std::to_string(number) + std::string(number % 4 * 100, 'k')};
    const std::size_t choice = random_.below(100);
    if (choice < 65) {
      write({key}, 0);
    } else if (choice < 73) {
      const std::string name = "group" + std::to_string(++writes_);
      write({{space, name + "a"}, {space, name + "b"}, {space, name + "c"}}, writes_);
    } else if (choice < 92) {
      must(client(space).remove(key.second));
      model_.erase(key);
    } else if (choice < 98) {
      must(rig_.client().flush());
      for (auto& [name, expected] : model_) expected.flushed = true;
    } else if (random_.one_in(2)) {
      must(client(space).invalidate());
      std::erase_if(model_, [&](const auto& entry) { return entry.first.first == space; });
    }
    ever_.insert(key);
  }

  void write(const std::vector<Key>& keys, std::uint64_t group) {
    const bool pinned = group == 0 && random_.one_in(10);
    Puts puts;
    for (const Key& key : keys) {
      model_[key] = {pattern(1 + random_.below(1000UL << random_.below(8)), ++writes_), pinned,
                     false, group};
      puts.add(key.second, model_[key].value);
      ever_.insert(key);
    }
    const PutOptions options{
        .pin = pinned ? Pin::kHard : Pin::kNone, .overwrite = true, .atomic = true};
    must(client(keys[0].first).put_many(puts.items(), options));
  }

  void verify() {
    std::map<std::uint64_t, std::set<bool>> groups;
    for (const Key& key : ever_) {
      const std::optional<std::string> value = get(client(key.first), key.second);
      const auto known = model_.find(key);
      if (known == model_.end()) {
        EXPECT_FALSE(value) << "came back: " << key.second;
        continue;
      }
      const Expected& expected = known->second;
      if (expected.group != 0 && !tight_) groups[expected.group].insert(value.has_value());
      EXPECT_TRUE(!value || value == expected.value) << "wrong or old: " << key.second;
      EXPECT_TRUE(value || !expected.flushed || (tight_ && !expected.pinned))
          << "lost: " << key.second;
      ++(value ? kept : lost);
      // An eviction that was not synced may be undone later, so only a remove makes a miss final.
      if (value) continue;
      must(client(key.first).remove(key.second));
      model_.erase(known);
    }
    for (const auto& [group, present] : groups) EXPECT_EQ(present.size(), 1) << "split: " << group;
  }

  Random random_;
  bool tight_;
  std::unique_ptr<SimulatedDisk> disk_ = std::make_unique<SimulatedDisk>();
  DiskRig rig_;
  std::map<Key, Expected> model_;
  std::set<Key> ever_;
  std::uint64_t writes_ = 0;
};

TEST(PowerLoss, LosesNothingFlushedAndBringsNothingBack) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    PowerCuts cuts(seed);
    for (int round = 0; round < 12; ++round) {
      cuts.round();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", round " << round;
    }
    EXPECT_GT(cuts.kept, 100);
    EXPECT_GT(cuts.lost, 5);
  }
}

class SimulatedDrive : public ::testing::Test {
 protected:
  SimulatedDisk disk;
  DiskRig rig{8 * kMiB, DiskIo::kAuto, 1, &disk};
};

TEST_F(SimulatedDrive, AStartReadsNoPayload) {
  rig.put_values(0, 64, kValue);
  rig.restart();
  EXPECT_EQ(rig->stat("objects"), 64);
  EXPECT_LE(disk.payload_bytes_read(), 4 * kKiB);
}

TEST_F(SimulatedDrive, FailingReadsAreCountedMisses) {
  rig.put_values(0, 64, kValue);
  rig.restart();
  disk.fail(Direction::kRead, "payloads", EIO);
  EXPECT_EQ(rig.count_values(0, 32, kValue), 0);
  EXPECT_EQ(rig->stat("disk_errors"), 32);
  disk.fail(Direction::kRead, "payloads", 0);
  EXPECT_EQ(rig.count_values(0, 64, kValue), 32);
}

TEST_F(SimulatedDrive, AFullFileSystemLeavesAMemoryCacheUntilItHasRoomAgain) {
  disk.fail(Direction::kWrite, "payloads", ENOSPC);
  rig.put_values(0, 300, kValue);
  EXPECT_THAT(message_of(rig.client().flush()), HasSubstr("a write failed"));
  EXPECT_GE(rig->stat("disk_errors"), 300);
  disk.fail(Direction::kWrite, "payloads", 0);
  must(rig.client().flush());
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 300, kValue), 16);
}

TEST_F(SimulatedDrive, ARemovalThatCannotBeWrittenTakesTheRecordsWithIt) {
  rig.put_values(0, 4, kValue);
  must(rig.client().flush());
  disk.fail(Direction::kWrite, "records", EIO);
  EXPECT_TRUE(must(rig.client().remove("0")));
  EXPECT_EQ(rig.count_values(0, 4, kValue), 3);
  EXPECT_THAT(message_of(rig.client().flush()), HasSubstr("nothing there will outlive"));
  rig.stop();
  disk.fail(Direction::kWrite, "records", 0);
  rig.restart();
  EXPECT_EQ(get(rig.client(), "0"), std::nullopt);
}

TEST_F(SimulatedDrive, ARemovalThatCouldBeUndoneSaysSo) {
  rig.put_values(0, 2, kValue);
  must(rig.client().flush());
  disk.fail(Direction::kWrite, "records", EROFS);
  disk.make_indestructible();
  for (int again = 0; again < 2; ++again) {
    EXPECT_THAT(message_of(rig.client().remove("0")), HasSubstr("a restart could undo it"));
  }
}

TEST_F(SimulatedDrive, AStalledDriveBoundsTheBacklogAndKeepsTheMemoryUnderItsWrites) {
  disk.stall(Direction::kWrite, true);
  rig.put_values(0, 8, kValue);
  ASSERT_TRUE(eventually([&] { return rig->stat("disk_operations") > 0; }));
  const std::string value = pattern(kValue, 99);
  EXPECT_EQ(code_of(rig.client().put("more", source_of(value), {}, {.timeout = 300ms})),
            Code::kStoreFull);
  must(rig.client().remove("0"));
  EXPECT_EQ(rig->stat("retired_bytes"), kValue);
  EXPECT_EQ(code_of(rig.client().flush({.timeout = 10ms})), Code::kTimeout);
  disk.stall(Direction::kWrite, false);
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 8, kValue), 7);
}

TEST_F(SimulatedDrive, ReadersShareOneReadWhichOutlivesAnOverwrite) {
  rig.put_values(0, 1, kValue);
  must(rig.client().demote(Names{"0"}));
  disk.stall(Direction::kRead, true);
  std::string late(kValue, '-');
  EXPECT_EQ(code_of(rig.client().get_into("0", target_of(late), {.timeout = 20ms})),
            Code::kTimeout);
  {
    std::vector<std::jthread> readers;
    for (int reader = 0; reader < 4; ++reader) {
      readers.emplace_back([&] { EXPECT_EQ(get(rig->connect(), "0"), pattern(kValue, 0)); });
    }
    EXPECT_TRUE(eventually([&] { return rig->stat("waiting_calls") == 4; }));
    put(rig.client(), "0", "new", {.overwrite = true});
    disk.stall(Direction::kRead, false);
  }
  EXPECT_EQ(rig->stat("disk_read_bytes"), kValue);
  EXPECT_TRUE(late == std::string(kValue, '-'));
  EXPECT_TRUE(eventually([&] { return rig->stat("memory_used_bytes") == kGranuleBytes; }));
}

TEST_F(SimulatedDrive, ASlowPutCannotOutliveAnInvalidation) {
  const Client doomed = must(rig.client().in_namespace("doomed"));
  for (std::uint64_t n = 0; n < 200; ++n) put(doomed, std::to_string(n), pattern(kValue, n));
  rig.put_values(0, 4, kValue);
  must(rig.client().flush());
  disk.stall(Direction::kWrite, true);
  put(doomed, "being written", pattern(256 * kKiB, 0));
  Reservation slow = must(doomed.reserve("being filled", kValue)).value();
  must(doomed.invalidate());
  must(slow.commit());
  disk.stall(Direction::kWrite, false);
  rig.restart();
  EXPECT_EQ(rig->stat("objects"), 4);
  EXPECT_EQ(rig.count_values(0, 4, kValue), 4);
}

}  // namespace
}  // namespace tiffin::test

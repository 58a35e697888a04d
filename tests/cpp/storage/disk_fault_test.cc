// Tests the disk tier on a simulated drive, under power loss, I/O errors and stalls.
#include <set>

#include "disk_rig.h"
#include "simulated_disk.h"
#include "storage/disk/format.h"

namespace tiffin::test {
namespace {

using disk::Direction;

// Runs random operations and power losses against a model, which records for each key the only
// value that it may have and whether it must exist.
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

TEST(PowerLoss, LosesNoFlushedKeyAndResurrectsNone) {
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

  // The node keeps running, so this starts a second node on a copy of its drive.
  std::uint64_t count_after_power_loss(std::uint64_t first, std::uint64_t end) {
    Random random(end);
    const std::unique_ptr<SimulatedDisk> after = disk.lose_power(random);
    SimulatedDisk copy;
    DiskRig other(8 * kMiB, DiskIo::kAuto, 1, &copy);
    other.stop();
    for (const char* name : {"records", "payloads"})
      copy.overwrite(other.file(name), 0, after->bytes_of(rig.file(name)));
    other.restart();
    return other.count_values(first, end, kValue);
  }
};

TEST_F(SimulatedDrive, StartUpReadsNoPayload) {
  rig.put_values(0, 64, kValue);
  rig.restart();
  EXPECT_EQ(rig->stat("objects"), 64);
  EXPECT_LE(disk.payload_bytes_read(), 4 * kKiB);
}

TEST_F(SimulatedDrive, AFailedReadIsRetriedAndNeverDropsAValue) {
  rig.put_values(0, 8, kValue, Pin::kHard);
  rig.restart();
  disk.fail(Direction::kRead, "payloads", EIO, 2);
  EXPECT_EQ(rig.count_values(0, 4, kValue), 4);
  disk.fail(Direction::kRead, "payloads", EIO);
  EXPECT_EQ(code_of(rig.client().view("4")), Code::kUnavailable);
  EXPECT_GT(rig->stat("disk_errors"), 1);
  disk.fail(Direction::kRead, "payloads", 0);
  EXPECT_EQ(rig.count_values(0, 8, kValue), 8);
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 8, kValue), 8);
}

TEST_F(SimulatedDrive, OnlyAChecksumThatIsWrongTwiceDropsAValue) {
  rig.put_values(0, 1, kValue, Pin::kHard);
  rig.restart();
  const std::string value = pattern(kValue, 0);
  const std::size_t at = disk.bytes_of(rig.file("payloads")).find(value);
  disk.misread_once();
  EXPECT_EQ(get(rig.client(), "0"), value);
  EXPECT_EQ(rig->stat("disk_errors"), 1);
  rig.restart();
  disk.overwrite(rig.file("payloads"), at, "damage");
  EXPECT_EQ(get(rig.client(), "0"), std::nullopt);
}

TEST_F(SimulatedDrive, StartUpFailsWithoutChangesOnUnreadableRecords) {
  rig.put_values(0, 8, kValue, Pin::kHard);
  rig.stop();
  const std::string records = disk.bytes_of(rig.file("records"));
  disk.fail(Direction::kRead, "records", EIO, SimulatedDisk::kAlways, disk::kPageBytes);
  EXPECT_THAT(rig.refusal(), HasSubstr("tiffin disk repair"));
  disk.fail(Direction::kRead, "records", EIO, SimulatedDisk::kAlways, 0);
  disk.fail(Direction::kRead, "payloads", EIO, SimulatedDisk::kAlways, 0);
  EXPECT_THAT(rig.refusal(), HasSubstr("cannot read the header"));
  EXPECT_EQ(disk.bytes_of(rig.file("records")), records);
  disk.fail(Direction::kRead, "payloads", 0);
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 8, kValue), 8);
}

TEST_F(SimulatedDrive, AFlushAfterAFailedSyncRewritesUnsyncedData) {
  std::uint64_t first = 0;
  for (const char* file : {"payloads", "records"}) {
    for (const unsigned failures : {1U, SimulatedDisk::kAlways}) {
      SCOPED_TRACE(std::string(file) + " " + std::to_string(failures));
      // The unpinned ones have left memory by the time of the sync.
      disk.fail_syncs(file, failures);
      rig.put_values(first, first + 2, kValue);
      must(rig.client().demote(Names{std::to_string(first), std::to_string(first + 1)}));
      rig.put_values(first + 2, first + 6, kValue, Pin::kHard);
      for (int again = 0; failures > 1 && again < 2; ++again)
        EXPECT_EQ(code_of(rig.client().flush()), Code::kUnavailable);
      if (failures > 1) disk.fail_syncs(file, 0);
      must(rig.client().flush());
      first += 6;
      EXPECT_EQ(count_after_power_loss(0, first), first);
    }
  }
}

TEST_F(SimulatedDrive, ShutdownFailsOnlyIfAHardPinIsNotDurable) {
  for (const Pin pin : {Pin::kSoft, Pin::kHard}) {
    disk.fail(Direction::kWrite, "payloads", 0);
    rig.restart();
    disk.fail(Direction::kWrite, "payloads", EIO);
    rig.put_values(0, 2, kValue, pin);
    EXPECT_THAT(message_of(rig->node.stop()),
                HasSubstr(pin == Pin::kHard ? "2 hard pins are not safely on disk" : "no error"));
  }
}

TEST_F(SimulatedDrive, ACrashAtAnyPointOfAnOverwriteLeavesTheOldValuesOrTheNew) {
  rig.options.disks[0].size_bytes = kMiB;
  rig.restart();
  const auto write = [&](std::uint64_t seed, const PutOptions& options) {
    const std::string value = pattern(20'000, seed);
    must(rig.client().put_many(Puts().add("a", value).add("b", value).items(), options));
  };
  std::uint64_t seed = 0;
  for (const bool atomic : {false, true}) {
    const PutOptions options{
        .pin = atomic ? Pin::kNone : Pin::kHard, .overwrite = true, .atomic = atomic};
    write(++seed, options);
    must(rig.client().flush());
    disk.record_crashes(seed);
    write(++seed, options);
    const auto crashes = disk.take_crashes();
    for (std::size_t point = 0; point < crashes.size(); ++point) {
      rig.restart_on(*crashes[point]);
      const bool has_returned = point + 2 >= crashes.size();
      for (const char* key : {"a", "b"}) {
        const std::optional<std::string> found = get(rig.client(), key);
        EXPECT_TRUE(found == pattern(20'000, seed) ||
                    (found == pattern(20'000, seed - 1) && !has_returned))
            << "seed " << seed << ", point " << point;
      }
      EXPECT_TRUE(!atomic || get(rig.client(), "a") == get(rig.client(), "b"));
    }
    rig.restart_on(disk);
  }
}

TEST_F(SimulatedDrive, AnUnwritableOverwriteKeepsTheOldHardPinAndReportsIt) {
  rig.put_values(0, 1, kValue, Pin::kHard);
  rig.put_values(1, 2, kValue);
  must(rig.client().flush());
  disk.fail(Direction::kWrite, "payloads", EIO);
  const std::string value = "new";
  const PutOptions options{.pin = Pin::kHard, .overwrite = true};
  EXPECT_THAT(message_of(rig.client().put("0", source_of(value), options)),
              HasSubstr("a restart would bring back"));
  EXPECT_TRUE(put(rig.client(), "1", value, options));
  EXPECT_EQ(count_after_power_loss(0, 1), 1);
  EXPECT_EQ(count_after_power_loss(1, 2), 0);
  disk.fail(Direction::kWrite, "payloads", 0);
  rig.restart();
  EXPECT_EQ(get(rig.client(), "0"), value);
}

TEST_F(SimulatedDrive, AFullFileSystemDegradesToAMemoryCacheAndRecovers) {
  disk.fail(Direction::kWrite, "payloads", ENOSPC);
  rig.put_values(0, 300, kValue);
  EXPECT_THAT(message_of(rig.client().flush()), HasSubstr("a write failed"));
  EXPECT_GE(rig->stat("disk_errors"), 300);
  disk.fail(Direction::kWrite, "payloads", 0);
  must(rig.client().flush());
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 300, kValue), 16);
}

TEST_F(SimulatedDrive, AnUnwritableRemovalFailsAndLosesNoOtherValue) {
  rig.put_values(0, 4, kValue, Pin::kHard);
  must(rig.client().flush());
  disk.fail(Direction::kWrite, "records", EIO, 1);
  EXPECT_TRUE(must(rig.client().remove("0")));
  disk.fail(Direction::kWrite, "records", ENOSPC);
  for (int again = 0; again < 2; ++again) {
    EXPECT_THAT(message_of(rig.client().remove("1")), HasSubstr("a restart could undo it"));
    EXPECT_EQ(code_of(rig.client().flush()), Code::kUnavailable);
  }
  EXPECT_EQ(count_after_power_loss(2, 4), 2);
  disk.fail(Direction::kWrite, "records", 0);
  EXPECT_FALSE(must(rig.client().remove("1")));
  EXPECT_EQ(count_after_power_loss(0, 4), 2);
  must(rig.client().flush());
}

TEST_F(SimulatedDrive, RemovedBytesAreZeroedByWritesWithoutHolePunching) {
  rig.put_values(0, 3, kValue);
  must(rig.client().flush());
  must(rig.client().remove("1"));
  disk.fail(Direction::kWrite, "payloads", EIO);
  EXPECT_THAT(message_of(rig.client().flush()), HasSubstr("cannot be zeroed"));
  disk.fail(Direction::kWrite, "payloads", 0);
  must(rig.client().flush());
  EXPECT_EQ(disk.bytes_of(rig.file("payloads")).find(pattern(64, 1)), std::string::npos);
  EXPECT_EQ(count_after_power_loss(0, 3), 2);
}

TEST_F(SimulatedDrive, AStalledDriveBoundsTheBacklogAndKeepsWriteBuffersAllocated) {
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

TEST_F(SimulatedDrive, ReadersShareOneReadThatSurvivesAnOverwrite) {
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

TEST_F(SimulatedDrive, APutInProgressDoesNotSurviveAnInvalidation) {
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

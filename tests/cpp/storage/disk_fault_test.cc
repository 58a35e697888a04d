// Tests the disk tier on a simulated drive, under power loss, I/O errors and stalls.
#include <set>

#include "simulated_disk.h"
#include "storage/disk/format.h"
#include "test_disk_node.h"

namespace tiffin::test {
namespace {

using disk::Direction;

// Runs random operations and power losses against a model, which records for each key the only
// value that it may have and whether it must exist.
class PowerLossModel {
 public:
  explicit PowerLossModel(std::uint64_t seed)
      : random_(seed),
        disk_is_small_(seed % 2 == 1),
        test_node_(disk_is_small_ ? kMiB : 8 * kMiB, DiskIo::kAuto, 2, disk_.get()) {}

  void round() {
    for (std::size_t steps = random_.below(150); steps > 0; --steps) step();
    std::this_thread::sleep_for(random_.below(3) * 3ms);
    std::unique_ptr<SimulatedDisk> after = disk_->lose_power(random_);
    test_node_.stop();
    disk_ = std::move(after);
    test_node_.options.file_system = disk_.get();
    test_node_.options.disk_compression = random_.one_in(2);
    test_node_.restart();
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

  Client client(const std::string& ns) const { return must(test_node_.client().in_namespace(ns)); }

  void step() {
    const std::string ns = random_.one_in(3) ? "other" : "";
    const std::size_t number = random_.below(120);
    const Key key{ns, std::to_string(number) + std::string(number % 4 * 100, 'k')};
    const std::size_t choice = random_.below(100);
    if (choice < 65) {
      write({key}, 0);
    } else if (choice < 73) {
      const std::string name = "group" + std::to_string(++writes_);
      write({{ns, name + "a"}, {ns, name + "b"}, {ns, name + "c"}}, writes_);
    } else if (choice < 92) {
      must(client(ns).remove(key.second));
      model_.erase(key);
    } else if (choice < 98) {
      must(test_node_.client().flush());
      for (auto& [name, expected] : model_) expected.flushed = true;
    } else if (random_.one_in(2)) {
      must(client(ns).invalidate());
      std::erase_if(model_, [&](const auto& entry) { return entry.first.first == ns; });
    }
    all_keys_.insert(key);
  }

  void write(const std::vector<Key>& keys, std::uint64_t group) {
    const bool pinned = group == 0 && random_.one_in(10);
    PutBatch puts;
    for (const Key& key : keys) {
      const auto value_of = random_.one_in(2) ? pattern : bfloat16_pattern;
      model_[key] = {value_of(1 + random_.below(1000UL << random_.below(8)), ++writes_), pinned,
                     false, group};
      puts.add(key.second, model_[key].value);
      all_keys_.insert(key);
    }
    const PutOptions options{.pin = pinned ? Pin::kHard : Pin::kNone,
                             .overwrite = true,
                             .atomic = true,
                             .element_bytes = 2};
    must(client(keys[0].first).put_many(puts.items(), options));
  }

  void verify() {
    std::map<std::uint64_t, std::set<bool>> groups;
    for (const Key& key : all_keys_) {
      const std::optional<std::string> value = get(client(key.first), key.second);
      const auto known = model_.find(key);
      if (known == model_.end()) {
        EXPECT_FALSE(value) << "came back: " << key.second;
        continue;
      }
      const Expected& expected = known->second;
      if (expected.group != 0 && !disk_is_small_) groups[expected.group].insert(value.has_value());
      EXPECT_TRUE(!value || value == expected.value) << "wrong or old: " << key.second;
      EXPECT_TRUE(value || !expected.flushed || (disk_is_small_ && !expected.pinned))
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
  bool disk_is_small_;
  std::unique_ptr<SimulatedDisk> disk_ = std::make_unique<SimulatedDisk>();
  TestDiskNode test_node_;
  std::map<Key, Expected> model_;
  std::set<Key> all_keys_;
  std::uint64_t writes_ = 0;
};

TEST(PowerLoss, LosesNoFlushedKeyAndResurrectsNone) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    PowerLossModel model(seed);
    for (int round = 0; round < 12; ++round) {
      model.round();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", round " << round;
    }
    EXPECT_GT(model.kept, 100);
    EXPECT_GT(model.lost, 5);
  }
}

class SimulatedDrive : public ::testing::Test {
 protected:
  SimulatedDisk disk;
  TestDiskNode test_node{8 * kMiB, DiskIo::kAuto, 1, &disk};

  // The node keeps running, so this starts a second node on a copy of its drive.
  std::uint64_t count_after_power_loss(std::uint64_t first, std::uint64_t end) {
    Random random(end);
    const std::unique_ptr<SimulatedDisk> after = disk.lose_power(random);
    SimulatedDisk copy;
    TestDiskNode other(8 * kMiB, DiskIo::kAuto, 1, &copy);
    other.stop();
    for (const char* name : {"records", "payloads"})
      copy.overwrite(other.file(name), 0, after->bytes_of(test_node.file(name)));
    other.value_of = test_node.value_of;
    other.restart();
    return other.count_values(first, end, kValue);
  }
};

// The parameter says whether the node compresses.
class PlainOrCompressed : public SimulatedDrive, public ::testing::WithParamInterface<bool> {
 protected:
  PlainOrCompressed() {
    if (GetParam()) test_node.enable_compression();
  }
};

INSTANTIATE_TEST_SUITE_P(SimulatedDrive, PlainOrCompressed, ::testing::Bool());

TEST_F(SimulatedDrive, StartUpReadsNoPayload) {
  test_node.put_values(0, 64, kValue);
  test_node.restart();
  EXPECT_EQ(test_node->stat("objects"), 64);
  EXPECT_LE(disk.payload_bytes_read(), 4 * kKiB);
}

TEST_P(PlainOrCompressed, AFailedReadIsRetriedAndNeverDropsAValue) {
  test_node.put_values(0, 8, kValue, Pin::kHard);
  test_node.restart();
  disk.fail(Direction::kRead, "payloads", EIO, 2);
  EXPECT_EQ(test_node.count_values(0, 4, kValue), 4);
  disk.fail(Direction::kRead, "payloads", EIO);
  EXPECT_EQ(code_of(test_node.client().view("4")), Code::kUnavailable);
  EXPECT_GT(test_node->stat("disk_errors"), 1);
  disk.fail(Direction::kRead, "payloads", 0);
  EXPECT_EQ(test_node.count_values(0, 8, kValue), 8);
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 8, kValue), 8);
}

TEST_P(PlainOrCompressed, OnlyAChecksumThatIsWrongTwiceDropsAValue) {
  test_node.put_values(0, 1, kValue, Pin::kHard);
  test_node.restart();
  const std::string value = test_node.value_of(kValue, 0);
  disk.misread_once();
  EXPECT_EQ(get(test_node.client(), "0"), value);
  EXPECT_EQ(test_node->stat("disk_errors"), 1);
  test_node.restart();
  disk.overwrite(test_node.file("payloads"), disk::kPageBytes + 100, "damage");
  EXPECT_EQ(get(test_node.client(), "0"), std::nullopt);
}

TEST_F(SimulatedDrive, StartUpFailsWithoutChangesOnUnreadableRecords) {
  test_node.put_values(0, 8, kValue, Pin::kHard);
  test_node.stop();
  const std::string records = disk.bytes_of(test_node.file("records"));
  disk.fail(Direction::kRead, "records", EIO, SimulatedDisk::kAlways, disk::kPageBytes);
  EXPECT_THAT(test_node.start_error(), HasSubstr("tiffin disk repair"));
  disk.fail(Direction::kRead, "records", EIO, SimulatedDisk::kAlways, 0);
  disk.fail(Direction::kRead, "payloads", EIO, SimulatedDisk::kAlways, 0);
  EXPECT_THAT(test_node.start_error(), HasSubstr("cannot read the header"));
  EXPECT_EQ(disk.bytes_of(test_node.file("records")), records);
  disk.fail(Direction::kRead, "payloads", 0);
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 8, kValue), 8);
}

TEST_P(PlainOrCompressed, AFlushAfterAFailedSyncRewritesUnsyncedData) {
  std::uint64_t first = 0;
  for (const char* file : {"payloads", "records"}) {
    for (const unsigned failures : {1U, SimulatedDisk::kAlways}) {
      SCOPED_TRACE(std::string(file) + " " + std::to_string(failures));
      // The unpinned ones have left memory by the time of the sync.
      disk.fail_syncs(file, failures);
      test_node.put_values(first, first + 2, kValue);
      must(test_node.client().demote(Names{std::to_string(first), std::to_string(first + 1)}));
      test_node.put_values(first + 2, first + 6, kValue, Pin::kHard);
      for (int again = 0; failures > 1 && again < 2; ++again)
        EXPECT_EQ(code_of(test_node.client().flush()), Code::kUnavailable);
      if (failures > 1) disk.fail_syncs(file, 0);
      must(test_node.client().flush());
      first += 6;
      EXPECT_EQ(count_after_power_loss(0, first), first);
    }
  }
}

TEST_P(PlainOrCompressed, ShutdownFailsOnlyIfAHardPinIsNotDurable) {
  for (const Pin pin : {Pin::kSoft, Pin::kHard}) {
    disk.fail(Direction::kWrite, "payloads", 0);
    test_node.restart();
    disk.fail(Direction::kWrite, "payloads", EIO);
    test_node.put_values(0, 2, kValue, pin);
    EXPECT_THAT(message_of(test_node->node.stop()),
                HasSubstr(pin == Pin::kHard ? "2 hard pins are not safely on disk" : "no error"));
  }
}

TEST_P(PlainOrCompressed, ACrashAtAnyPointOfAnOverwriteLeavesTheOldValuesOrTheNew) {
  test_node.options.disks[0].size_bytes = kMiB;
  test_node.restart();
  const auto write = [&](std::uint64_t seed, const PutOptions& options) {
    const std::string value = test_node.value_of(20'000, seed);
    must(test_node.client().put_many(PutBatch().add("a", value).add("b", value).items(), options));
  };
  std::uint64_t seed = 0;
  for (const bool atomic : {false, true}) {
    const PutOptions options{.pin = atomic ? Pin::kNone : Pin::kHard,
                             .overwrite = true,
                             .atomic = atomic,
                             .element_bytes = 2};
    write(++seed, options);
    must(test_node.client().flush());
    disk.record_crashes(seed);
    write(++seed, options);
    const auto crashes = disk.take_crashes();
    for (std::size_t point = 0; point < crashes.size(); ++point) {
      test_node.restart_on(*crashes[point]);
      const bool has_returned = point + 2 >= crashes.size();
      for (const char* key : {"a", "b"}) {
        const std::optional<std::string> found = get(test_node.client(), key);
        EXPECT_TRUE(found == test_node.value_of(20'000, seed) ||
                    (found == test_node.value_of(20'000, seed - 1) && !has_returned))
            << "seed " << seed << ", point " << point;
      }
      EXPECT_TRUE(!atomic || get(test_node.client(), "a") == get(test_node.client(), "b"));
    }
    test_node.restart_on(disk);
  }
}

TEST_P(PlainOrCompressed, AnUnwritableOverwriteKeepsTheOldHardPinAndReportsIt) {
  test_node.put_values(0, 1, kValue, Pin::kHard);
  test_node.put_values(1, 2, kValue);
  must(test_node.client().flush());
  disk.fail(Direction::kWrite, "payloads", EIO);
  const std::string value = "new";
  const PutOptions options{.pin = Pin::kHard, .overwrite = true};
  EXPECT_THAT(message_of(test_node.client().put("0", source_of(value), options)),
              HasSubstr("a restart would bring back"));
  EXPECT_TRUE(put(test_node.client(), "1", value, options));
  EXPECT_EQ(count_after_power_loss(0, 1), 1);
  EXPECT_EQ(count_after_power_loss(1, 2), 0);
  disk.fail(Direction::kWrite, "payloads", 0);
  test_node.restart();
  EXPECT_EQ(get(test_node.client(), "0"), value);
}

TEST_P(PlainOrCompressed, AFullFileSystemDegradesToAMemoryCacheAndRecovers) {
  disk.fail(Direction::kWrite, "payloads", ENOSPC);
  test_node.put_values(0, 300, kValue);
  EXPECT_THAT(message_of(test_node.client().flush()), HasSubstr("a write failed"));
  EXPECT_GE(test_node->stat("disk_errors"), 300);
  disk.fail(Direction::kWrite, "payloads", 0);
  must(test_node.client().flush());
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 300, kValue), 16);
}

TEST_F(SimulatedDrive, AnUnwritableRemovalFailsAndLosesNoOtherValue) {
  test_node.put_values(0, 4, kValue, Pin::kHard);
  must(test_node.client().flush());
  disk.fail(Direction::kWrite, "records", EIO, 1);
  EXPECT_TRUE(must(test_node.client().remove("0")));
  disk.fail(Direction::kWrite, "records", ENOSPC);
  for (int again = 0; again < 2; ++again) {
    EXPECT_THAT(message_of(test_node.client().remove("1")), HasSubstr("a restart could undo it"));
    EXPECT_EQ(code_of(test_node.client().flush()), Code::kUnavailable);
  }
  EXPECT_EQ(count_after_power_loss(2, 4), 2);
  disk.fail(Direction::kWrite, "records", 0);
  EXPECT_FALSE(must(test_node.client().remove("1")));
  EXPECT_EQ(count_after_power_loss(0, 4), 2);
  must(test_node.client().flush());
}

TEST_F(SimulatedDrive, RemovedBytesAreZeroedByWritesWithoutHolePunching) {
  test_node.put_values(0, 3, kValue);
  must(test_node.client().flush());
  must(test_node.client().remove("1"));
  disk.fail(Direction::kWrite, "payloads", EIO);
  EXPECT_THAT(message_of(test_node.client().flush()), HasSubstr("cannot be zeroed"));
  disk.fail(Direction::kWrite, "payloads", 0);
  must(test_node.client().flush());
  EXPECT_EQ(disk.bytes_of(test_node.file("payloads")).find(pattern(64, 1)), std::string::npos);
  EXPECT_EQ(count_after_power_loss(0, 3), 2);
}

TEST_P(PlainOrCompressed, AStalledDriveBoundsTheBacklogAndKeepsWriteBuffersAllocated) {
  test_node.options.disk_min_speed = 0;
  test_node.restart();
  disk.stall(Direction::kWrite, true);
  test_node.put_values(0, 8, kValue);
  ASSERT_TRUE(eventually([&] { return test_node->stat("disk_operations") > 0; }));
  const std::string value = pattern(kValue, 99);
  EXPECT_EQ(code_of(test_node.client().put("more", source_of(value), {}, {.timeout = 300ms})),
            Code::kStoreFull);
  must(test_node.client().remove("0"));
  EXPECT_EQ(test_node->stat("retired_bytes"), kValue);
  EXPECT_EQ(code_of(test_node.client().flush({.timeout = 10ms})), Code::kTimeout);
  disk.stall(Direction::kWrite, false);
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 8, kValue), 7);
}

TEST_P(PlainOrCompressed, ReadersShareOneReadThatSurvivesAnOverwrite) {
  test_node.put_values(0, 1, kValue);
  must(test_node.client().demote(Names{"0"}));
  const std::uint64_t stored = GetParam() ? test_node->stat("disk_compressed_bytes") : kValue;
  disk.stall(Direction::kRead, true);
  std::string late(kValue, '-');
  EXPECT_EQ(code_of(test_node.client().get_into("0", target_of(late), {.timeout = 20ms})),
            Code::kTimeout);
  {
    std::vector<std::jthread> readers;
    for (int reader = 0; reader < 4; ++reader) {
      readers.emplace_back(
          [&] { EXPECT_EQ(get(test_node->connect(), "0"), test_node.value_of(kValue, 0)); });
    }
    EXPECT_TRUE(eventually([&] { return test_node->stat("waiting_calls") == 4; }));
    put(test_node.client(), "0", "new", {.overwrite = true});
    disk.stall(Direction::kRead, false);
  }
  EXPECT_EQ(test_node->stat("disk_read_bytes"), round_up(stored, disk::kPageBytes));
  EXPECT_TRUE(late == std::string(kValue, '-'));
  EXPECT_TRUE(eventually([&] { return test_node->stat("memory_used_bytes") == kGranuleBytes; }));
}

TEST_P(PlainOrCompressed, APutInProgressDoesNotSurviveAnInvalidation) {
  const Client invalidated = must(test_node.client().in_namespace("invalidated"));
  for (std::uint64_t n = 0; n < 200; ++n) put(invalidated, std::to_string(n), pattern(kValue, n));
  test_node.put_values(0, 4, kValue);
  must(test_node.client().flush());
  disk.stall(Direction::kWrite, true);
  put(invalidated, "being written", test_node.value_of(256 * kKiB, 0));
  Reservation slow = must(invalidated.reserve("being filled", kValue)).value();
  must(invalidated.invalidate());
  must(slow.commit());
  disk.stall(Direction::kWrite, false);
  test_node.restart();
  EXPECT_EQ(test_node->stat("objects"), 4);
  EXPECT_EQ(test_node.count_values(0, 4, kValue), 4);
}

}  // namespace
}  // namespace tiffin::test

// Tests which writes the disk tier defers, skips and rejects, and that a flush makes up for them.
#include <set>

#include "simulated_disk.h"
#include "storage/store/write_speed.h"
#include "test_disk_node.h"

namespace tiffin::test {
namespace {

class DiskBacklog : public ::testing::Test {
 protected:
  static constexpr std::size_t kBlock = 16 * kKiB;  // The memory holds 64, and the disk 251.

  ~DiskBacklog() override { disk.stall(disk::Direction::kWrite, false); }

  Client blocks() const { return test_node.client().with_kind(KeyKind::kBlock); }
  static std::string key_of(std::uint64_t prompt, std::uint64_t block) {
    return std::to_string(prompt) + "/" + std::to_string(block);
  }
  void put_prompt(std::uint64_t prompt, std::uint64_t length, const PutOptions& options = {}) {
    PutBatch puts;
    for (std::uint64_t n = 0; n < length; ++n)
      puts.add(key_of(prompt, n), pattern(kBlock, prompt + n), n > 0 ? key_of(prompt, n - 1) : "");
    for (const auto& result : must(blocks().put_many(puts.items(), options))) must(result);
  }
  void await_backlog() {
    ASSERT_TRUE(eventually([&] { return test_node->stat("disk_backlog_bytes") == 0; }));
  }
  // Fails the test if a block is stored without its parent.
  std::set<std::string> stored_blocks() const {
    std::set<std::string> keys;
    for (const ObjectInfo& object : must(blocks().list("", 1000))) keys.insert(object.key);
    for (const std::string& key : keys) {
      const std::uint64_t block = std::stoull(key.substr(key.find('/') + 1));
      EXPECT_TRUE(block == 0 || keys.contains(key_of(std::stoull(key), block - 1))) << key;
    }
    return keys;
  }
  // Puts three times what the disk holds, at the disk's pace. No prompt is used again.
  void overfill_disk() {
    for (std::uint64_t prompt = 0; prompt < 96; ++prompt) {
      put_prompt(prompt, 8);
      await_backlog();
    }
  }

  SimulatedDisk disk;
  TestDiskNode test_node{4 * kMiB, DiskIo::kAuto, 1, &disk};
};

TEST_F(DiskBacklog, BlocksPassAHungDriveAndAFlushWritesThoseThatAreLeft) {
  test_node.options.disk_min_speed = 0;
  test_node.restart();
  disk.stall(disk::Direction::kWrite, true);
  for (std::uint64_t prompt = 0; prompt < 80; ++prompt) put_prompt(prompt, 8);
  const std::set<std::string> left = stored_blocks();
  EXPECT_EQ(left.size(), 64);
  EXPECT_EQ(test_node->stat("disk_skipped_writes"), 640 - 64);
  EXPECT_EQ(test_node->stat("disk_skipped_bytes"), (640 - 64) * kBlock);
  EXPECT_EQ(code_of(test_node.client().flush({.timeout = 10ms})), Code::kTimeout);

  disk.stall(disk::Direction::kWrite, false);
  must(test_node.client().flush());
  Random random(1);
  const std::unique_ptr<SimulatedDisk> after = disk.lose_power(random);
  test_node.restart_on(*after);
  EXPECT_EQ(stored_blocks(), left);
  EXPECT_EQ(get(blocks(), key_of(79, 7)), pattern(kBlock, 79 + 7));
  test_node.stop();
}

TEST_F(DiskBacklog, DeferredBlocksAreWrittenOnceTheDriveCatchesUp) {
  disk.stall(disk::Direction::kWrite, true);
  for (std::uint64_t prompt = 0; prompt < 8; ++prompt) put_prompt(prompt, 8);
  disk.stall(disk::Direction::kWrite, false);
  await_backlog();
  EXPECT_EQ(test_node->stat("disk_objects"), 64);
}

TEST_F(DiskBacklog, HardPinsDoNotWaitBecauseOfBlocksAndAreNeverSkipped) {
  disk.stall(disk::Direction::kWrite, true);
  for (std::uint64_t prompt = 0; prompt < 8; ++prompt) put_prompt(prompt, 8);
  must(blocks().pin_many(Names{key_of(7, 3)}, Pin::kHard));
  put_prompt(100, 2, {.pin = Pin::kHard});
  test_node.put_values(0, 2, kBlock, Pin::kHard);
  for (std::uint64_t prompt = 8; prompt < 40; ++prompt) put_prompt(prompt, 8);
  disk.stall(disk::Direction::kWrite, false);
  await_backlog();
  test_node.restart();
  EXPECT_EQ(test_node->stat("hard_pinned_objects"), 5);
  EXPECT_TRUE(stored_blocks().contains(key_of(7, 3)));
}

TEST_F(DiskBacklog, OnlyHardPinsKeepWaitingForAHungDrive) {
  disk.stall(disk::Direction::kWrite, true);
  test_node.put_values(0, 200, kBlock);
  EXPECT_EQ(test_node->stat("disk_slow"), 1);
  const std::uint64_t left = test_node->stat("objects");
  EXPECT_EQ(test_node->stat("disk_skipped_writes"), 200 - left);
  const std::string value = "pinned";
  const auto pinned =
      test_node.client().put("pin", source_of(value), {.pin = Pin::kHard}, {.timeout = 50ms});
  EXPECT_EQ(code_of(pinned), Code::kStoreFull);

  disk.stall(disk::Direction::kWrite, false);
  must(test_node.client().flush());
  EXPECT_EQ(test_node->stat("disk_slow"), 0);
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 200, kBlock), left);
}

TEST_F(DiskBacklog, OnlyAFullDiskRejectsBlocksAndAFlushWritesThem) {
  for (std::uint64_t prompt = 200; prompt < 230; ++prompt) {
    put_prompt(prompt, 8);
    await_backlog();
  }
  EXPECT_EQ(test_node->stat("disk_objects"), 240);
  overfill_disk();
  EXPECT_GT(test_node->stat("disk_rejected_writes"), 96 * 8 / 2);
  EXPECT_LT(test_node->stat("disk_rejected_writes"), 96 * 8 * 3 / 4);
  EXPECT_GT(test_node->stat("disk_unwritten_bytes"), 0);

  must(test_node.client().flush());
  const std::set<std::string> flushed = stored_blocks();
  EXPECT_EQ(test_node->stat("disk_objects"), flushed.size());
  EXPECT_EQ(test_node->stat("disk_unwritten_bytes"), 0);
  test_node.restart();
  EXPECT_EQ(stored_blocks(), flushed);
}

TEST_F(DiskBacklog, APromptLongerThanMemoryIsStoredAlthoughItsBlocksAreRejected) {
  overfill_disk();
  const std::uint64_t rejected = test_node->stat("disk_rejected_writes");
  for (std::uint64_t prompt = 200; prompt < 204; ++prompt) {
    put_prompt(prompt, 150);
    EXPECT_TRUE(stored_blocks().contains(key_of(prompt, 149)));
  }
  EXPECT_GT(test_node->stat("disk_rejected_writes"), rejected + 64);
}

TEST_F(DiskBacklog, AdmittingAllRejectsNothing) {
  test_node.options.disk_admission = DiskAdmission::kAll;
  test_node.restart();
  overfill_disk();
  EXPECT_GE(test_node->stat("disk_written_bytes"), kBlock * 96 * 8);
  EXPECT_EQ(test_node->stat("disk_rejected_writes") + test_node->stat("disk_skipped_writes"), 0);
}

TEST(WriteSpeed, ADriveIsSlowForAsLongAsItStaysBelowTheMinimum) {
  store::WriteSpeed speed;
  speed.set_minimum(64 * kMiB);
  Time now;
  // Returns for how many of the values, of 1 MiB each, the drive counted as slow.
  const auto write = [&](int values, Clock::duration each) {
    int slow = 0;
    for (int value = 0; value < values; ++value) {
      speed.on_written(kMiB);
      speed.update(now += each, true);
      slow += speed.is_slow() ? 1 : 0;
    }
    return slow;
  };
  EXPECT_EQ(write(1000, 10ms), 0);
  EXPECT_GT(write(200, 20ms), 50);
  EXPECT_EQ(write(1000, 20ms), 1000);
  EXPECT_LE(write(1000, 1ms), 128);

  speed.update(now, false);
  speed.on_started(640 * kMiB);
  EXPECT_EQ(speed.update(now, true), now + 10s);
}

}  // namespace
}  // namespace tiffin::test

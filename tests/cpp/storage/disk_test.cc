// Tests the disk tier on real files, with each I/O mode.
#include "storage/disk/check.h"
#include "storage/disk/format.h"
#include "storage/disk/maintenance.h"
#include "test_disk_node.h"

namespace tiffin::test {
namespace {

TEST_P(EachDiskIo, HoldsFarMoreThanMemoryAndKeepsItAcrossARestart) {
  TestDiskNode test_node(32 * kMiB, GetParam(), 2);
  const std::vector<std::size_t> sizes{1, 100, 2048, 2049, 4096, 20'000, kValue, 300'001, kMiB};
  for (std::uint64_t size_index = 0; size_index < sizes.size(); ++size_index) {
    test_node.put_values(size_index * 100, (size_index * 100) + 20, sizes[size_index]);
  }
  for (int run = 0; run < 2; ++run, test_node.restart()) {
    for (std::uint64_t size_index = 0; size_index < sizes.size(); ++size_index) {
      EXPECT_EQ(
          test_node.count_values(size_index * 100, (size_index * 100) + 20, sizes[size_index]), 20)
          << sizes[size_index];
    }
    EXPECT_GT(test_node->stat("disk_hits"), 100);
    EXPECT_EQ(test_node->stat("evictions") + test_node->stat("disk_errors"), 0);
  }
  for (const DiskOptions& drive : test_node.options.disks) {
    EXPECT_GT(std::filesystem::file_size(drive.folder + "/tiffin.records"),
              disk::kPageBytes + (10 * disk::kCellBytes));
  }
}

TEST_P(EachDiskIo, OneBatchOfReadsMayBeLargerThanMemory) {
  TestDiskNode test_node(16 * kMiB, GetParam());
  test_node.put_values(0, 128, kValue);
  std::vector<std::string> keys(128);
  std::vector<std::string> buffers(128, std::string(kValue, '-'));
  std::vector<Target> targets(128);
  std::vector<GetItem> items;
  for (std::size_t n = 0; n < 128; ++n) {
    keys[n] = std::to_string(n);
    targets[n] = target_of(buffers[n]);
    items.push_back({keys[n], {&targets[n], 1}, 10});
  }
  must(test_node.client().get_many_into(items));
  for (std::size_t n = 0; n < 128; ++n) {
    ASSERT_TRUE(buffers[n] == pattern(kValue, n).substr(10) + "----------") << n;
  }
}

TEST_P(EachDiskIo, NeighboursShareAnOperationAndAHitIsPromoted) {
  TestDiskNode test_node(16 * kMiB, GetParam());
  test_node.put_values(0, 6, kValue);
  const Names keys{"0", "1", "2", "3", "4", "5"};
  for (const auto& demoted : must(test_node.client().demote(keys))) EXPECT_TRUE(must(demoted));
  EXPECT_EQ(test_node->stat("memory_used_bytes"), 0);
  for (int pass = 0; pass < 2; ++pass) EXPECT_EQ(test_node.count_values(0, 6, kValue), 6);
  EXPECT_EQ(test_node->stat("disk_operations"), 2);
  EXPECT_EQ(test_node->stat("disk_hits"), 6);

  must(test_node.client().demote(keys));
  must(test_node.client().prefetch(Names{"0", "absent"}));
  const Lease lease = must(test_node.client().lease(Names{"1", "2"}, 1h));
  EXPECT_TRUE(eventually([&] { return test_node->stat("promotions") == 6 + 3; }));
}

TEST_P(EachDiskIo, PinsParentsAndRemovalsSurviveARestart) {
  TestDiskNode test_node(2 * kMiB, GetParam());
  const auto blocks = [&] { return test_node.client().with_kind(KeyKind::kBlock); };
  const std::string long_key(kMaxKeyBytes, 'R');
  must(blocks().put_many(PutBatch().add("root", "r").add(long_key, "l", "root").items()));
  for (const char* key : {"removed", "replaced", "pinned later"})
    put(test_node.client(), key, "old");
  put(test_node.client(), "soft", "v", {.pin = Pin::kSoft});
  put(must(test_node.client().in_namespace("invalidated")), "key", "v", {.pin = Pin::kHard});
  must(test_node.client().flush());
  must(blocks().pin_many(Names{long_key}, Pin::kHard));
  must(test_node.client().pin_many(Names{"pinned later"}, Pin::kHard));
  must(test_node.client().remove("removed"));
  put(test_node.client(), "replaced", "new", {.overwrite = true});
  must(must(test_node.client().in_namespace("invalidated")).invalidate());

  test_node.restart();
  EXPECT_EQ(test_node->stat("objects"), 5);
  EXPECT_EQ(test_node->stat("soft_pinned_objects"), 1);
  EXPECT_EQ(get(test_node.client(), "replaced"), "new");
  test_node.put_values(0, 200, kValue);
  test_node.restart();
  EXPECT_EQ(get(test_node.client(), "replaced"), std::nullopt);
  EXPECT_EQ(get(test_node.client(), "pinned later"), "old");
  EXPECT_EQ(get(blocks(), long_key), "l");
  EXPECT_EQ(get(blocks(), "root"), "r");  // Only its pinned child protects it.
}

TEST_P(EachDiskIo, KeepsAHotPrefixAndEvictsAColdChainFromItsEnd) {
  TestDiskNode test_node(4 * kMiB, GetParam());
  const Client blocks = test_node.client().with_kind(KeyKind::kBlock);
  for (const std::string chain : {"hot", "cold"}) {
    PutBatch puts;
    for (std::uint64_t n = 0; n < 20; ++n) {
      puts.add(chain + std::to_string(n), pattern(kValue, n),
               n > 0 ? chain + std::to_string(n - 1) : "");
    }
    must(blocks.put_many(puts.items()));
  }
  for (std::uint64_t n = 0; n < 60; ++n) {
    for (std::uint64_t hot = 0; hot < 4; ++hot) {
      ASSERT_EQ(get(blocks, "hot" + std::to_string(hot)), pattern(kValue, hot));
    }
    test_node.put_values(n, n + 1, kValue);
    must(test_node.client().flush());
    const std::size_t cold = must(blocks.list("cold", 100)).size();
    ASSERT_TRUE(cold == 0 || must(blocks.exists("cold" + std::to_string(cold - 1))));
    ASSERT_FALSE(must(blocks.exists("cold" + std::to_string(cold))));
  }
  EXPECT_EQ(must(blocks.list("", 100)).size(), 4);
}

TEST_P(EachDiskIo, HardPinsFillBothTiersBeforeAPutFails) {
  TestDiskNode test_node(4 * kMiB, GetParam());
  std::uint64_t stored = 0;
  while (test_node.client()
             .put(std::to_string(stored), source_of(pattern(kValue, stored)),
                  {.pin = Pin::kHard, .wait_for_room = false})
             .ok()) {
    ++stored;
  }
  EXPECT_EQ(stored, 62 + 16);
  EXPECT_THAT(message_of(test_node.client().flush()), HasSubstr("16 objects are in memory only"));
  for (std::uint64_t n = 0; n < 16; ++n) must(test_node.client().remove(std::to_string(n)));
  must(test_node.client().flush());
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, stored, kValue), 62);
}

TEST_P(EachDiskIo, ALargeValueFitsBetweenScatteredPins) {
  TestDiskNode test_node(2 * kMiB, GetParam());
  for (std::uint64_t n = 0; n < 62; ++n) {
    test_node.put_values(n, n + 1, 32 * kKiB, n % 2 == 0 ? Pin::kHard : Pin::kNone);
  }
  test_node.put_values(100, 101, 900'001);
  must(test_node.client().flush());
  test_node.restart();
  EXPECT_EQ(test_node.count_values(100, 101, 900'001), 1);
  EXPECT_GE(test_node.count_values(0, 62, 32 * kKiB), 31);
}

TEST_P(EachDiskIo, TinyValuesSharePagesAndTheirRecordsBorrowPayloadSpace) {
  TestDiskNode test_node(4 * kMiB, GetParam());
  test_node.put_values(0, 12'000, 100);
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 12'000, 100), 12'000);
  test_node.put_values(12'000, 40'000, 100);
  test_node.restart();
  EXPECT_GT(test_node.count_values(0, 40'000, 100), 12'000);
  EXPECT_LE(test_node->stat("disk_used_bytes"), 4 * kMiB);
}

TEST_P(EachDiskIo, ResizingLosesNoHardPin) {
  TestDiskNode test_node(16 * kMiB, GetParam());
  test_node.put_values(0, 200, kValue);
  test_node.put_values(200, 220, kValue, Pin::kHard);
  test_node.put_values(300, 400, 1000, Pin::kHard);
  test_node.stop();
  test_node.options.disks[0].size_bytes = kMiB;
  EXPECT_THAT(message_of(Node::start(test_node.options)), HasSubstr("None was lost"));

  for (const std::uint64_t size : {4 * kMiB, 4 * kMiB, 32 * kMiB}) {
    test_node.options.disks[0].size_bytes = size;
    test_node.restart();
    EXPECT_EQ(test_node.count_values(200, 220, kValue) + test_node.count_values(300, 400, 1000),
              120);
    EXPECT_GT(test_node.count_values(0, 200, kValue), 30);
    EXPECT_EQ(test_node->stat("disk_errors"), 0);
    EXPECT_LE(std::filesystem::file_size(test_node.file("payloads")) +
                  std::filesystem::file_size(test_node.file("records")),
              size);
  }
  test_node.put_values(1000, 1400, kValue);
  EXPECT_EQ(test_node.count_values(1000, 1400, kValue), 400);
}

TEST_P(EachDiskIo, ACorruptValueOrRecordIsACountedMissAndCheckFindsIt) {
  TestDiskNode test_node(4 * kMiB, GetParam());
  test_node.put_values(100'000, 100'010, kValue);
  test_node.stop();
  patch_file(test_node.file("payloads"),
             read_file(test_node.file("payloads")).find(pattern(kValue, 100'003)) + 777, "!");
  patch_file(test_node.file("records"), read_file(test_node.file("records")).find("100005"), "2");

  std::string named;
  const disk::CheckReport report =
      must(disk::check(test_node.options.disks[0].folder,
                       {[](auto, auto) {}, [&](std::string_view key) { named += key; }}));
  EXPECT_EQ(std::tuple(report.objects, report.corrupt_values, report.corrupt_records, named),
            std::tuple(9, 1, 1, "100003"));

  test_node.restart();
  EXPECT_EQ(test_node.count_values(100'000, 100'010, kValue), 8);
  EXPECT_EQ(test_node->stat("disk_errors"), 2);
  EXPECT_EQ(test_node->stat("misses"), 2);
  test_node.put_values(100'000, 100'010, kValue);
  test_node.restart();
  EXPECT_EQ(test_node.count_values(100'000, 100'010, kValue), 10);
  EXPECT_EQ(test_node->stat("disk_errors"), 0);
}

TEST_P(EachDiskIo, FilesTruncatedOrDeletedUnderLoadCauseOnlyMisses) {
  for (const char* name : {"payloads", "records"}) {
    for (const bool deleted : {false, true}) {
      SCOPED_TRACE(std::string(name) + (deleted ? " deleted" : " truncated"));
      TestDiskNode test_node(4 * kMiB, GetParam());
      test_node.put_values(0, 50, kValue);
      must(test_node.client().flush());
      if (deleted) {
        std::filesystem::remove(test_node.file(name));
      } else {
        std::filesystem::resize_file(test_node.file(name), 100);
      }
      test_node.count_values(0, 50, kValue);
      must(test_node.client().remove("49"));
      test_node.put_values(100, 260, kValue);
      const bool flushed = test_node.client().flush().ok();
      EXPECT_GT(test_node->stat("disk_errors"), 0);
      EXPECT_GT(test_node.count_values(100, 260, kValue), 0);
      if (deleted && std::string_view(name) == "records") {
        EXPECT_THAT(test_node.start_error(), HasSubstr("tiffin.records is missing"));
        must(disk::repair_drive(test_node.options.disks[0].folder));
      }
      test_node.restart();
      EXPECT_EQ(get(test_node.client(), "49"), std::nullopt);
      EXPECT_TRUE(test_node.count_values(259, 260, kValue) == 1 || !flushed);
    }
  }
}

TEST_P(EachDiskIo, AFlushAfterARemovalLeavesNoByteOfAnyCopy) {
  TestDiskNode test_node(4 * kMiB, GetParam());
  const auto invalidated = [&] { return must(test_node.client().in_namespace("invalidated")); };
  const auto is_on_disk = [&](std::uint64_t seed) {
    return read_file(test_node.file("payloads")).find(pattern(24, seed)) != std::string::npos;
  };
  test_node.put_values(0, 10, 100, Pin::kHard);
  test_node.put_values(10, 14, 10'000, Pin::kHard);
  put(invalidated(), "key", pattern(10'000, 20));
  must(test_node.client().flush());
  put(test_node.client(), "3", pattern(100, 21), {.overwrite = true});
  put(test_node.client(), "11", pattern(5000, 22), {.overwrite = true});
  test_node.restart();
  for (const std::uint64_t seed : {3U, 11U, 20U, 21U, 22U}) ASSERT_TRUE(is_on_disk(seed)) << seed;

  for (const char* key : {"3", "11", "5"}) must(test_node.client().remove(key));
  must(invalidated().invalidate());
  must(test_node.client().flush());
  for (const std::uint64_t seed : {3U, 5U, 11U, 20U, 21U, 22U})
    EXPECT_FALSE(is_on_disk(seed)) << seed;
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 10, 100) + test_node.count_values(10, 14, 10'000), 8 + 3);
}

std::string name_of(const ::testing::TestParamInfo<DiskIo>& each) {
  return std::array{"auto", "threads", "buffered"}[each.index];
}

INSTANTIATE_TEST_SUITE_P(Disk, EachDiskIo,
                         ::testing::Values(DiskIo::kAuto, DiskIo::kThreads, DiskIo::kBuffered),
                         name_of);

TEST(Disk, TheWriteBudgetHoldsAcrossARestart) {
  TestDiskNode test_node(16 * kMiB);
  test_node.options.disks[0].write_budget_bytes = 2 * kMiB;
  for (std::uint64_t run = 0; run < 2; ++run) {
    test_node.restart();
    test_node.put_values(run * 100, (run + 1) * 100, kValue);
    EXPECT_THAT(message_of(test_node.client().flush()), HasSubstr("write budget"));
    EXPECT_EQ(test_node->stat("disk_objects"), 32);
    EXPECT_EQ(test_node.count_values((run * 100) + 99, (run + 1) * 100, kValue), 1);
  }
}

TEST(Disk, ASecondNodeOnTheFolderFailsWithThePidOfTheFirst) {
  TestDiskNode test_node(kMiB);
  EXPECT_THAT(message_of(Node::start(test_node.options)),
              HasSubstr("pid " + std::to_string(::getpid())));
  EXPECT_THAT(message_of(disk::check(test_node.options.disks[0].folder, {})),
              HasSubstr("is using"));
}

TEST(Disk, ANewerFormatIsRejectedAndLeftUntouched) {
  TestDiskNode test_node(kMiB);
  put(test_node.client(), "key", "value");
  test_node.stop();
  patch_file(test_node.file("records"), 0, disk::encode(disk::Header{.format = 4}));
  std::filesystem::remove(test_node.file("payloads"));
  const std::string before = read_file(test_node.file("records"));
  EXPECT_THAT(message_of(Node::start(test_node.options)),
              HasSubstr("disk format 4, and this release reads formats 1 to 3"));
  EXPECT_EQ(read_file(test_node.file("records")), before);
  EXPECT_FALSE(std::filesystem::exists(test_node.file("payloads")));
}

TEST(Disk, RandomlyCorruptedRecordsNeverYieldAWrongByte) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    Random random(seed);
    TestDiskNode test_node(2 * kMiB);
    test_node.put_values(0, 50, 500);
    test_node.put_values(50, 100, 5000);
    put(test_node.client(), std::string(700, 'k'), "v");
    must(test_node.client().flush());
    must(test_node.client().remove("7"));
    test_node.stop();
    const std::string records = read_file(test_node.file("records"));
    for (int hit = 0; hit < 5; ++hit) {
      // Misplaced writes put valid cells where they do not belong.
      const std::size_t cells = records.size() / disk::kCellBytes;
      patch_file(test_node.file("records"), random.below(cells) * disk::kCellBytes,
                 records.substr(random.below(cells) * disk::kCellBytes, disk::kCellBytes));
      patch_file(test_node.file("records"), random.below(records.size()),
                 pattern(1 + random.below(9), seed));
    }
    test_node.restart();
    EXPECT_LT(test_node.count_values(0, 50, 500) + test_node.count_values(50, 100, 5000), 100)
        << "seed " << seed;
    EXPECT_EQ(get(test_node.client(), "7"), std::nullopt);
    must(test_node.client().invalidate());
    EXPECT_TRUE(eventually([&] { return test_node->stat("disk_used_bytes") == 0; }));
  }
}

}  // namespace
}  // namespace tiffin::test

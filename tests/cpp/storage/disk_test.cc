// Tests the disk tier on real files, with each I/O mode.
#include "disk_rig.h"
#include "storage/disk/check.h"
#include "storage/disk/format.h"
#include "storage/disk/maintenance.h"

namespace tiffin::test {
namespace {

TEST_P(EachDiskIo, HoldsFarMoreThanMemoryAndKeepsItAcrossARestart) {
  DiskRig rig(32 * kMiB, GetParam(), 2);
  const std::vector<std::size_t> sizes{1, 100, 2048, 2049, 4096, 20'000, kValue, 300'001, kMiB};
  for (std::uint64_t kind = 0; kind < sizes.size(); ++kind) {
    rig.put_values(kind * 100, (kind * 100) + 20, sizes[kind]);
  }
  for (int run = 0; run < 2; ++run, rig.restart()) {
    for (std::uint64_t kind = 0; kind < sizes.size(); ++kind) {
      EXPECT_EQ(rig.count_values(kind * 100, (kind * 100) + 20, sizes[kind]), 20) << sizes[kind];
    }
    EXPECT_GT(rig->stat("disk_hits"), 100);
    EXPECT_EQ(rig->stat("evictions") + rig->stat("disk_errors"), 0);
  }
  for (const DiskOptions& drive : rig.options.disks) {
    EXPECT_GT(std::filesystem::file_size(drive.folder + "/tiffin.records"),
              disk::kPageBytes + (10 * disk::kCellBytes));
  }
}

TEST_P(EachDiskIo, OneBatchOfReadsMayBeLargerThanMemory) {
  DiskRig rig(16 * kMiB, GetParam());
  rig.put_values(0, 128, kValue);
  std::vector<std::string> keys(128);
  std::vector<std::string> buffers(128, std::string(kValue, '-'));
  std::vector<Target> targets(128);
  std::vector<GetItem> items;
  for (std::size_t n = 0; n < 128; ++n) {
    keys[n] = std::to_string(n);
    targets[n] = target_of(buffers[n]);
    items.push_back({keys[n], {&targets[n], 1}, 10});
  }
  must(rig.client().get_many_into(items));
  for (std::size_t n = 0; n < 128; ++n) {
    ASSERT_TRUE(buffers[n] == pattern(kValue, n).substr(10) + "----------") << n;
  }
}

TEST_P(EachDiskIo, NeighboursShareAnOperationAndAHitIsPromoted) {
  DiskRig rig(16 * kMiB, GetParam());
  rig.put_values(0, 6, kValue);
  const Names keys{"0", "1", "2", "3", "4", "5"};
  for (const auto& demoted : must(rig.client().demote(keys))) EXPECT_TRUE(must(demoted));
  EXPECT_EQ(rig->stat("memory_used_bytes"), 0);
  for (int pass = 0; pass < 2; ++pass) EXPECT_EQ(rig.count_values(0, 6, kValue), 6);
  EXPECT_EQ(rig->stat("disk_operations"), 2);
  EXPECT_EQ(rig->stat("disk_hits"), 6);

  must(rig.client().demote(keys));
  must(rig.client().prefetch(Names{"0", "absent"}));
  const Lease lease = must(rig.client().lease(Names{"1", "2"}, 1h));
  EXPECT_TRUE(eventually([&] { return rig->stat("promotions") == 6 + 3; }));
}

TEST_P(EachDiskIo, PinsParentsAndRemovalsSurviveARestart) {
  DiskRig rig(2 * kMiB, GetParam());
  const auto blocks = [&] { return rig.client().with_kind(KeyKind::kBlock); };
  const std::string long_key(kMaxKeyBytes, 'R');
  must(blocks().put_many(Puts().add("root", "r").add(long_key, "l", "root").items()));
  for (const char* key : {"removed", "replaced", "pinned later"}) put(rig.client(), key, "old");
  put(rig.client(), "soft", "v", {.pin = Pin::kSoft});
  put(must(rig.client().in_namespace("doomed")), "key", "v", {.pin = Pin::kHard});
  must(rig.client().flush());
  must(blocks().pin_many(Names{long_key}, Pin::kHard));
  must(rig.client().pin_many(Names{"pinned later"}, Pin::kHard));
  must(rig.client().remove("removed"));
  put(rig.client(), "replaced", "new", {.overwrite = true});
  must(must(rig.client().in_namespace("doomed")).invalidate());

  rig.restart();
  EXPECT_EQ(rig->stat("objects"), 5);
  EXPECT_EQ(rig->stat("soft_pinned_objects"), 1);
  EXPECT_EQ(get(rig.client(), "replaced"), "new");
  rig.put_values(0, 200, kValue);
  rig.restart();
  EXPECT_EQ(get(rig.client(), "replaced"), std::nullopt);
  EXPECT_EQ(get(rig.client(), "pinned later"), "old");
  EXPECT_EQ(get(blocks(), long_key), "l");
  EXPECT_EQ(get(blocks(), "root"), "r");  // Only its pinned child protects it.
}

TEST_P(EachDiskIo, KeepsAHotPrefixAndEvictsAColdChainFromItsEnd) {
  DiskRig rig(4 * kMiB, GetParam());
  const Client blocks = rig.client().with_kind(KeyKind::kBlock);
  for (const std::string chain : {"hot", "cold"}) {
    Puts puts;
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
    rig.put_values(n, n + 1, kValue);
    must(rig.client().flush());
    const std::size_t cold = must(blocks.list("cold", 100)).size();
    ASSERT_TRUE(cold == 0 || must(blocks.exists("cold" + std::to_string(cold - 1))));
    ASSERT_FALSE(must(blocks.exists("cold" + std::to_string(cold))));
  }
  EXPECT_EQ(must(blocks.list("", 100)).size(), 4);
}

TEST_P(EachDiskIo, HardPinsFillBothTiersBeforeAPutFails) {
  DiskRig rig(4 * kMiB, GetParam());
  std::uint64_t stored = 0;
  while (rig.client()
             .put(std::to_string(stored), source_of(pattern(kValue, stored)),
                  {.pin = Pin::kHard, .wait_for_room = false})
             .ok()) {
    ++stored;
  }
  EXPECT_EQ(stored, 62 + 16);
  EXPECT_THAT(message_of(rig.client().flush()), HasSubstr("16 objects are in memory only"));
  for (std::uint64_t n = 0; n < 16; ++n) must(rig.client().remove(std::to_string(n)));
  must(rig.client().flush());
  rig.restart();
  EXPECT_EQ(rig.count_values(0, stored, kValue), 62);
}

TEST_P(EachDiskIo, ALargeValueFitsBetweenScatteredPins) {
  DiskRig rig(2 * kMiB, GetParam());
  for (std::uint64_t n = 0; n < 62; ++n) {
    rig.put_values(n, n + 1, 32 * kKiB, n % 2 == 0 ? Pin::kHard : Pin::kNone);
  }
  rig.put_values(100, 101, 900'001);
  must(rig.client().flush());
  rig.restart();
  EXPECT_EQ(rig.count_values(100, 101, 900'001), 1);
  EXPECT_GE(rig.count_values(0, 62, 32 * kKiB), 31);
}

TEST_P(EachDiskIo, TinyValuesSharePagesAndTheirRecordsBorrowPayloadSpace) {
  DiskRig rig(4 * kMiB, GetParam());
  rig.put_values(0, 12'000, 100);
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 12'000, 100), 12'000);
  rig.put_values(12'000, 40'000, 100);
  rig.restart();
  EXPECT_GT(rig.count_values(0, 40'000, 100), 12'000);
  EXPECT_LE(rig->stat("disk_used_bytes"), 4 * kMiB);
}

TEST_P(EachDiskIo, ResizingLosesNoHardPin) {
  DiskRig rig(16 * kMiB, GetParam());
  rig.put_values(0, 200, kValue);
  rig.put_values(200, 220, kValue, Pin::kHard);
  rig.put_values(300, 400, 1000, Pin::kHard);
  rig.stop();
  rig.options.disks[0].size_bytes = kMiB;
  EXPECT_THAT(message_of(Node::start(rig.options)), HasSubstr("None was lost"));

  for (const std::uint64_t size : {4 * kMiB, 4 * kMiB, 32 * kMiB}) {
    rig.options.disks[0].size_bytes = size;
    rig.restart();
    EXPECT_EQ(rig.count_values(200, 220, kValue) + rig.count_values(300, 400, 1000), 120);
    EXPECT_GT(rig.count_values(0, 200, kValue), 30);
    EXPECT_EQ(rig->stat("disk_errors"), 0);
    EXPECT_LE(std::filesystem::file_size(rig.file("payloads")) +
                  std::filesystem::file_size(rig.file("records")),
              size);
  }
  rig.put_values(1000, 1400, kValue);
  EXPECT_EQ(rig.count_values(1000, 1400, kValue), 400);
}

TEST_P(EachDiskIo, ACorruptValueOrRecordIsACountedMissAndCheckFindsIt) {
  DiskRig rig(4 * kMiB, GetParam());
  rig.put_values(100'000, 100'010, kValue);
  rig.stop();
  patch_file(rig.file("payloads"),
             read_file(rig.file("payloads")).find(pattern(kValue, 100'003)) + 777, "!");
  patch_file(rig.file("records"), read_file(rig.file("records")).find("100005"), "2");

  std::string named;
  const disk::CheckReport report =
      must(disk::check(rig.options.disks[0].folder,
                       {[](auto, auto) {}, [&](std::string_view key) { named += key; }}));
  EXPECT_EQ(std::tuple(report.objects, report.damaged_values, report.damaged_records, named),
            std::tuple(9, 1, 1, "100003"));

  rig.restart();
  EXPECT_EQ(rig.count_values(100'000, 100'010, kValue), 8);
  EXPECT_EQ(rig->stat("disk_errors"), 2);
  EXPECT_EQ(rig->stat("misses"), 2);
  rig.put_values(100'000, 100'010, kValue);
  rig.restart();
  EXPECT_EQ(rig.count_values(100'000, 100'010, kValue), 10);
  EXPECT_EQ(rig->stat("disk_errors"), 0);
}

TEST_P(EachDiskIo, FilesTruncatedOrDeletedUnderLoadCauseOnlyMisses) {
  for (const char* name : {"payloads", "records"}) {
    for (const bool deleted : {false, true}) {
      SCOPED_TRACE(std::string(name) + (deleted ? " deleted" : " truncated"));
      DiskRig rig(4 * kMiB, GetParam());
      rig.put_values(0, 50, kValue);
      must(rig.client().flush());
      if (deleted) {
        std::filesystem::remove(rig.file(name));
      } else {
        std::filesystem::resize_file(rig.file(name), 100);
      }
      rig.count_values(0, 50, kValue);
      must(rig.client().remove("49"));
      rig.put_values(100, 260, kValue);
      const bool flushed = rig.client().flush().ok();
      EXPECT_GT(rig->stat("disk_errors"), 0);
      EXPECT_GT(rig.count_values(100, 260, kValue), 0);
      if (deleted && std::string_view(name) == "records") {
        EXPECT_THAT(rig.refusal(), HasSubstr("tiffin.records is missing"));
        must(disk::repair_drive(rig.options.disks[0].folder));
      }
      rig.restart();
      EXPECT_EQ(get(rig.client(), "49"), std::nullopt);
      EXPECT_TRUE(rig.count_values(259, 260, kValue) == 1 || !flushed);
    }
  }
}

TEST_P(EachDiskIo, AFlushAfterARemovalLeavesNoByteOfAnyCopy) {
  DiskRig rig(4 * kMiB, GetParam());
  const auto doomed = [&] { return must(rig.client().in_namespace("doomed")); };
  const auto is_on_disk = [&](std::uint64_t seed) {
    return read_file(rig.file("payloads")).find(pattern(24, seed)) != std::string::npos;
  };
  rig.put_values(0, 10, 100, Pin::kHard);
  rig.put_values(10, 14, 10'000, Pin::kHard);
  put(doomed(), "key", pattern(10'000, 20));
  must(rig.client().flush());
  put(rig.client(), "3", pattern(100, 21), {.overwrite = true});
  put(rig.client(), "11", pattern(5000, 22), {.overwrite = true});
  rig.restart();
  for (const std::uint64_t seed : {3U, 11U, 20U, 21U, 22U}) ASSERT_TRUE(is_on_disk(seed)) << seed;

  for (const char* key : {"3", "11", "5"}) must(rig.client().remove(key));
  must(doomed().invalidate());
  must(rig.client().flush());
  for (const std::uint64_t seed : {3U, 5U, 11U, 20U, 21U, 22U})
    EXPECT_FALSE(is_on_disk(seed)) << seed;
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 10, 100) + rig.count_values(10, 14, 10'000), 8 + 3);
}

std::string name_of(const ::testing::TestParamInfo<DiskIo>& each) {
  return std::array{"auto", "threads", "buffered"}[each.index];
}

INSTANTIATE_TEST_SUITE_P(Disk, EachDiskIo,
                         ::testing::Values(DiskIo::kAuto, DiskIo::kThreads, DiskIo::kBuffered),
                         name_of);

TEST(Disk, TheWriteBudgetHoldsAcrossARestart) {
  DiskRig rig(16 * kMiB);
  rig.options.disks[0].write_budget_bytes = 2 * kMiB;
  for (std::uint64_t run = 0; run < 2; ++run) {
    rig.restart();
    rig.put_values(run * 100, (run + 1) * 100, kValue);
    EXPECT_THAT(message_of(rig.client().flush()), HasSubstr("write budget"));
    EXPECT_EQ(rig->stat("disk_objects"), 32);
    EXPECT_EQ(rig.count_values((run * 100) + 99, (run + 1) * 100, kValue), 1);
  }
}

TEST(Disk, ASecondNodeOnTheFolderFailsWithThePidOfTheFirst) {
  DiskRig rig(kMiB);
  EXPECT_THAT(message_of(Node::start(rig.options)), HasSubstr("pid " + std::to_string(::getpid())));
  EXPECT_THAT(message_of(disk::check(rig.options.disks[0].folder, {})), HasSubstr("is using"));
}

TEST(Disk, ANewerFormatIsRejectedAndLeftUntouched) {
  DiskRig rig(kMiB);
  put(rig.client(), "key", "value");
  rig.stop();
  patch_file(rig.file("records"), 0, disk::encode(disk::Header{.format = 3}));
  std::filesystem::remove(rig.file("payloads"));
  const std::string before = read_file(rig.file("records"));
  EXPECT_THAT(message_of(Node::start(rig.options)),
              HasSubstr("disk format 3, and this release reads formats 1 to 2"));
  EXPECT_EQ(read_file(rig.file("records")), before);
  EXPECT_FALSE(std::filesystem::exists(rig.file("payloads")));
}

TEST(Disk, RandomlyCorruptedRecordsNeverYieldAWrongByte) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    Random random(seed);
    DiskRig rig(2 * kMiB);
    rig.put_values(0, 50, 500);
    rig.put_values(50, 100, 5000);
    put(rig.client(), std::string(700, 'k'), "v");
    must(rig.client().flush());
    must(rig.client().remove("7"));
    rig.stop();
    const std::string records = read_file(rig.file("records"));
    for (int hit = 0; hit < 5; ++hit) {
      // Misplaced writes put valid cells where they do not belong.
      const std::size_t cells = records.size() / disk::kCellBytes;
      patch_file(rig.file("records"), random.below(cells) * disk::kCellBytes,
                 records.substr(random.below(cells) * disk::kCellBytes, disk::kCellBytes));
      patch_file(rig.file("records"), random.below(records.size()),
                 pattern(1 + random.below(9), seed));
    }
    rig.restart();
    EXPECT_LT(rig.count_values(0, 50, 500) + rig.count_values(50, 100, 5000), 100)
        << "seed " << seed;
    EXPECT_EQ(get(rig.client(), "7"), std::nullopt);
    must(rig.client().invalidate());
    EXPECT_EQ(rig->stat("disk_used_bytes"), 0);
  }
}

}  // namespace
}  // namespace tiffin::test

// Tests what is particular to compressed values on disk. disk_fault_test.cc covers their faults.
#include "simulated_disk.h"
#include "storage/disk/check.h"
#include "test_disk_node.h"

namespace tiffin::test {
namespace {

disk::CheckReport check_drive(const TestDiskNode& test_node) {
  return must(disk::check(test_node.options.disks[0].folder, {[](auto, auto) {}, [](auto) {}}));
}

TEST(DiskCompression, FitsMoreAndStaysReadableWithoutTheFlag) {
  TestDiskNode test_node(4 * kMiB);
  test_node.enable_compression();
  test_node.put_values(0, 80, kValue, Pin::kHard);
  must(test_node.client().flush());
  const std::uint64_t compressed = test_node->stat("disk_compressed_bytes");
  EXPECT_LT(compressed, 80 * kValue * 2 / 3);
  EXPECT_LT(test_node->stat("disk_written_bytes"), 4 * kMiB);
  test_node.stop();
  const disk::CheckReport report = check_drive(test_node);
  EXPECT_EQ(report.compressed_objects, 80);
  EXPECT_EQ(report.saved_bytes, (80 * kValue) - compressed);
  EXPECT_EQ(report.corrupt_values + report.corrupt_records, 0);

  test_node.options.disk_compression = false;
  test_node.restart();
  test_node.put_values(80, 81, kValue, Pin::kHard);
  must(test_node.client().flush());
  EXPECT_EQ(test_node->stat("disk_compressed_bytes"), compressed);
  EXPECT_EQ(test_node->stat("disk_uncompressed_bytes"), 80 * kValue);
  for (std::uint64_t n = 0; n < 81; n += 9) EXPECT_EQ(test_node.count_values(n, n + 9, kValue), 9);
  must(test_node.client().invalidate());
  for (const char* name : {"disk_used_bytes", "disk_compressed_bytes", "disk_uncompressed_bytes"})
    EXPECT_TRUE(eventually([&] { return test_node->stat(name) == 0; })) << name;
}

TEST(DiskCompression, StoresWhatWouldNotTakeFewerPagesAsItIs) {
  TestDiskNode test_node(kMiB);
  test_node.enable_compression();
  const std::array values{pattern(kValue, 1), std::string(disk::kPageBytes, 'x'),
                          bfloat16_pattern(2 * disk::kPageBytes, 1)};
  for (const std::string& value : values)
    put(test_node.client(), std::to_string(value.size()), value, {.element_bytes = 2});
  test_node.restart();
  EXPECT_EQ(test_node->stat("disk_compressed_bytes"), 0);
  for (const std::string& value : values) {
    EXPECT_NE(read_file(test_node.file("payloads")).find(value), std::string::npos);
    EXPECT_EQ(get(test_node.client(), std::to_string(value.size())), value);
  }
}

TEST(DiskCompression, DamageAnywhereInAPayloadGivesAMissOrTheValue) {
  constexpr std::size_t kBytes = 3 * disk::kPageBytes;
  constexpr std::size_t kCount = 60;
  TestDiskNode test_node(kMiB);
  test_node.enable_compression();
  test_node.put_values(0, kCount, kBytes);
  test_node.stop();
  const std::string payloads = read_file(test_node.file("payloads"));
  for (std::size_t n = 0; n < kCount; ++n) {
    const std::size_t at = ((1 + (2 * n)) * disk::kPageBytes) + (n < 4 ? n : 6100 + (n * n / 3));
    patch_file(test_node.file("payloads"), at, {static_cast<char>(payloads[at] ^ 1)});
  }
  const std::uint64_t corrupt = check_drive(test_node).corrupt_values;
  EXPECT_GT(corrupt, kCount * 3 / 4);
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, kCount, kBytes), kCount - corrupt);
  EXPECT_EQ(test_node->stat("disk_errors"), corrupt);
}

TEST(DiskCompression, ShrinkingADriveMovesCompressedHardPins) {
  TestDiskNode test_node(4 * kMiB);
  test_node.enable_compression();
  test_node.put_values(0, 60, kValue);
  // Together they exceed the smaller drive, unless they are compressed. The zeros share a page.
  test_node.put_values(60, 78, kValue, Pin::kHard);
  const std::string zeros(kValue, '\0');
  for (const char* key : {"a", "b"}) put(test_node.client(), key, zeros, {.pin = Pin::kHard});
  test_node.options.disks[0].size_bytes = kMiB;
  for (int start = 0; start < 2; ++start) {
    test_node.restart();
    EXPECT_EQ(test_node.count_values(60, 69, kValue) + test_node.count_values(69, 78, kValue), 18);
    for (const char* key : {"a", "b"}) EXPECT_EQ(get(test_node.client(), key), zeros);
    EXPECT_EQ(test_node->stat("disk_errors"), 0);
  }
}

TEST(DiskCompression, TheWriteBudgetCountsCompressedBytes) {
  TestDiskNode test_node(8 * kMiB);
  test_node.options.disks[0].write_budget_bytes = 2 * kMiB;
  test_node.enable_compression();
  test_node.put_values(0, 40, kValue);
  must(test_node.client().flush());
  EXPECT_EQ(test_node->stat("disk_objects"), 40);
  test_node.put_values(40, 54, kValue);
  EXPECT_THAT(message_of(test_node.client().flush()), HasSubstr("write budget"));
}

TEST(DiskCompression, AFlushErasesARemovedValue) {
  SimulatedDisk disk;
  TestDiskNode test_node(kMiB, DiskIo::kAuto, 1, &disk);
  test_node.enable_compression();
  test_node.put_values(0, 1, kValue);
  put(test_node.client(), "packed", std::string(kValue, 'x'));
  must(test_node.client().flush());
  test_node.put_values(1, 6, kValue);
  must(test_node.client().remove_many(Names{"packed", "0", "1", "2", "3", "4", "5"}));
  must(test_node.client().flush());
  EXPECT_EQ(disk.bytes_of(test_node.file("payloads")).find_first_not_of('\0', disk::kPageBytes),
            std::string::npos);
}

}  // namespace
}  // namespace tiffin::test

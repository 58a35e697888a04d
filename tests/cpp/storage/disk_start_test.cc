// Tests start-up with drives that are missing, foreign, corrupt or of format 1.
#include "simulated_disk.h"
#include "storage/disk/format.h"
#include "storage/disk/known_folders.h"
#include "storage/disk/maintenance.h"
#include "test_disk_node.h"

namespace tiffin::test {
namespace {

std::map<std::string, std::string> files_under(const std::string& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder))
    files[entry.path()] = entry.is_regular_file() ? read_file(entry.path()) : "";
  return files;
}

void expect_start_error(TestDiskNode& test_node, const std::string& cause) {
  test_node.stop();
  const auto before = files_under(test_node.folder());
  EXPECT_THAT(test_node.start_error(), HasSubstr(cause));
  EXPECT_TRUE(files_under(test_node.folder()) == before) << cause;
}

std::vector<std::string> folders_of(const TestDiskNode& test_node) {
  std::vector<std::string> folders;
  for (const DiskOptions& disk : test_node.options.disks) folders.push_back(disk.folder);
  return folders;
}

TEST(DiskStart, FailsOnAMissingDriveUntilDiskAccept) {
  TestDiskNode test_node(4 * kMiB, DiskIo::kAuto, 2);
  test_node.put_values(0, 64, kValue, Pin::kHard);
  const std::vector<DiskOptions> both = test_node.options.disks;
  test_node.options.disks = {both[1]};
  expect_start_error(test_node, "1 of this node's 2 drives is missing");
  test_node.options.disks.push_back({test_node.folder() + "/absent", kMiB});
  expect_start_error(test_node, "absent' holds none");
  test_node.options.disks = {both[1], test_node.options.disks[1], both[0]};
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 64, kValue), 64);

  test_node.stop();
  test_node.options.disks = {both[1]};
  EXPECT_EQ(must(disk::accept_drives(folders_of(test_node))), 1);
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 64, kValue), 32);
  test_node.options.disks = both;
  expect_start_error(test_node, "no longer");
  must(disk::reset_drive(both[0].folder));
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 64, kValue), 32);
}

TEST(DiskStart, RefusesAForeignDriveAndAnOldCopy) {
  TestDiskNode test_node(kMiB, DiskIo::kAuto, 2);
  TestDiskNode other(kMiB);
  test_node.put_values(0, 8, kValue, Pin::kHard);
  for (int run = 0; run < 3; ++run) other.restart();
  other.stop();
  test_node.options.disks.push_back(other.options.disks[0]);
  expect_start_error(test_node, "belongs to another node");

  const std::string copy = test_node.folder() + "/copy";
  std::filesystem::copy(test_node.options.disks[1].folder, copy);
  test_node.options.disks[2].folder = copy;
  expect_start_error(test_node, "is a copy of");
  test_node.options.disks.pop_back();
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 8, kValue), 8);
  test_node.options.disks[1].folder = copy;
  expect_start_error(test_node, "an earlier run");
}

TEST(DiskStart, DistinguishesAMovedDriveFromADeletedOne) {
  namespace fs = std::filesystem;
  TestDiskNode test_node(kMiB);
  const std::string mount = test_node.folder() + "/mount";
  const std::string away = test_node.folder() + "/away";
  test_node.options.disks[0].folder = mount + "/tiffin";
  test_node.restart();
  put(test_node.client(), "key", "old");
  test_node.stop();
  for (const std::string& moved : {mount, mount + "/tiffin"}) {
    fs::rename(moved, away);
    expect_start_error(test_node, "is missing");
    fs::create_directory(moved);
    expect_start_error(test_node, "is missing");
    fs::rename(away, moved);
  }

  fs::rename(mount, away);
  EXPECT_EQ(must(disk::accept_drives(folders_of(test_node))), 0);
  test_node.restart();
  test_node.stop();
  fs::remove_all(mount);
  fs::rename(away, mount);
  expect_start_error(test_node, "values that were removed since");
  EXPECT_EQ(must(disk::accept_drives(folders_of(test_node))), 1);
  test_node.restart();
  EXPECT_EQ(get(test_node.client(), "key"), "old");

  test_node.stop();
  fs::remove_all(mount);
  test_node.restart();
  EXPECT_EQ(test_node->stat("objects"), 0);
}

TEST(DiskStart, OneCorruptHeaderOrNamespaceRecordLosesNoObject) {
  TestDiskNode test_node(kMiB);
  put(must(test_node.client().in_namespace("precious")), "key", "value", {.pin = Pin::kHard});
  const auto is_kept = [&] {
    test_node.restart();
    const bool kept = get(must(test_node.client().in_namespace("precious")), "key") == "value";
    test_node.stop();
    return kept;
  };
  ASSERT_TRUE(is_kept());
  for (const char* name : {"records", "payloads", "records"}) {
    patch_file(test_node.file(name), 0, std::string(disk::kPageBytes, '\0'));
    EXPECT_TRUE(is_kept()) << name;
  }
  const auto names = [&] {
    const std::string records = read_file(test_node.file("records"));
    return std::pair(records.find("precious"), records.rfind("precious"));
  };
  EXPECT_NE(names().first / disk::kPageBytes, names().second / disk::kPageBytes);
  patch_file(test_node.file("records"), names().first, "q");
  EXPECT_TRUE(is_kept());
  patch_file(test_node.file("records"), names().second, "q");
  EXPECT_TRUE(is_kept());

  const auto [first, second] = names();
  for (const std::size_t at : {first, second}) patch_file(test_node.file("records"), at, "q");
  expect_start_error(test_node, "the record of a namespace that has hard pins is damaged");
  patch_file(test_node.file("records"), first, "p");
  EXPECT_TRUE(is_kept());
}

TEST(DiskStart, LostHeadersOrHardPinPayloadsRequireAnOperatorCommand) {
  TestDiskNode test_node(kMiB);
  test_node.put_values(0, 4, kValue, Pin::kHard);
  test_node.stop();
  for (const char* name : {"records", "payloads"}) patch_file(test_node.file(name), 0, "damage");
  expect_start_error(test_node, "has lost its header");
  must(disk::accept_drives(folders_of(test_node)));
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 4, kValue), 4);

  test_node.stop();
  std::filesystem::resize_file(test_node.file("payloads"), disk::kPageBytes + kValue);
  expect_start_error(test_node, "too short");
  EXPECT_EQ(must(disk::repair_drive(test_node.options.disks[0].folder)), 3);
  test_node.restart();
  EXPECT_EQ(test_node.count_values(0, 4, kValue), 1);
}

TEST(DiskStart, ALateStartUpFailureChangesNoFile) {
  TestDiskNode test_node(2 * kMiB);
  test_node.put_values(0, 100, 5000);
  test_node.put_values(100, 200, 5000, Pin::kHard);
  test_node.options.max_objects = 64;
  test_node.options.disks[0].size_bytes = kMiB;
  expect_start_error(test_node, "None was lost");
}

// Format 1 has the first 64 bytes of the header, and only the records file's copy has a run id.
void downgrade_to_format_1(SimulatedDisk& disk, const TestDiskNode& test_node, std::size_t drive) {
  const std::string records = disk.bytes_of(test_node.file("records", drive));
  disk::Header with_run_id = disk::decode_header(std::as_bytes(std::span(records))).value();
  with_run_id.format = 1;
  for (const auto& [name, header] :
       {std::pair("records", with_run_id), std::pair("payloads", disk::Header{.format = 1})}) {
    std::string page = disk::encode(header);
    page.resize(disk::kPageBytes);
    disk.overwrite(test_node.file(name, drive), 0, page);
  }
}

TEST(DiskStart, AKillAtAnyPointOfAMigrationOrOfAddingADriveLosesNothing) {
  for (const bool migrates : {true, false}) {
    SimulatedDisk disk;
    TestDiskNode test_node(kMiB, DiskIo::kAuto, 2, &disk);
    test_node.put_values(0, 20, kValue, Pin::kHard);
    ASSERT_GT(disk.bytes_of(test_node.file("records", 1)).size(), disk::kPageBytes);
    must(test_node.client().remove("7"));
    test_node.stop();
    for (std::size_t drive = 0; migrates && drive < 2; ++drive)
      downgrade_to_format_1(disk, test_node, drive);
    test_node.options.disks.insert(test_node.options.disks.begin(),
                                   {test_node.folder() + "/added", kMiB});
    disk.record_crashes(1);
    test_node.restart();
    const auto crashes = disk.take_crashes();
    EXPECT_GT(crashes.size(), 40);
    for (std::size_t point = 0; point < crashes.size(); ++point) {
      // Each snapshot stands for a separate host, so clear the known-folder entries.
      test_node.stop();
      for (const std::string& folder : folders_of(test_node)) must(disk::release_folder(folder));
      test_node.restart_on(*crashes[point]);
      ASSERT_EQ(test_node->stat("hard_pinned_objects"), 19) << "point " << point;
      EXPECT_EQ(test_node.count_values(0, 10, kValue), 9);
    }
    test_node.options.disks.pop_back();
    EXPECT_THAT(test_node.start_error(), HasSubstr("1 of this node's 3 drives is missing"));
  }
}

TEST(DiskStart, AKillAtAnyPointOfShrinkingLosesNoHardPin) {
  SimulatedDisk disk;
  TestDiskNode test_node(2 * kMiB, DiskIo::kAuto, 1, &disk);
  test_node.put_values(0, 20, kValue);
  test_node.put_values(20, 22, kValue, Pin::kHard);
  test_node.put_values(22, 24, 500, Pin::kHard);
  test_node.stop();
  test_node.options.disks[0].size_bytes = kMiB;
  disk.record_crashes(2);
  test_node.restart();
  const auto crashes = disk.take_crashes();
  for (std::size_t point = 0; point < crashes.size(); ++point) {
    test_node.restart_on(*crashes[point]);
    EXPECT_EQ(test_node.count_values(20, 22, kValue) + test_node.count_values(22, 24, 500), 4)
        << point;
  }
  test_node.stop();
}

}  // namespace
}  // namespace tiffin::test

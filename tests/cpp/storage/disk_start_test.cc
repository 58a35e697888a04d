// Tests start-up with drives that are missing, foreign, corrupt or of format 1.
#include "disk_rig.h"
#include "simulated_disk.h"
#include "storage/disk/format.h"
#include "storage/disk/known_folders.h"
#include "storage/disk/maintenance.h"

namespace tiffin::test {
namespace {

std::map<std::string, std::string> files_under(const std::string& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder))
    files[entry.path()] = entry.is_regular_file() ? read_file(entry.path()) : "";
  return files;
}

void expect_refusal(DiskRig& rig, const std::string& cause) {
  rig.stop();
  const auto before = files_under(rig.folder());
  EXPECT_THAT(rig.refusal(), HasSubstr(cause));
  EXPECT_TRUE(files_under(rig.folder()) == before) << cause;
}

std::vector<std::string> folders_of(const DiskRig& rig) {
  std::vector<std::string> folders;
  for (const DiskOptions& disk : rig.options.disks) folders.push_back(disk.folder);
  return folders;
}

TEST(DiskStart, FailsOnAMissingDriveUntilDiskAccept) {
  DiskRig rig(4 * kMiB, DiskIo::kAuto, 2);
  rig.put_values(0, 64, kValue, Pin::kHard);
  const std::vector<DiskOptions> both = rig.options.disks;
  rig.options.disks = {both[1]};
  expect_refusal(rig, "1 of this node's 2 drives is missing");
  rig.options.disks.push_back({rig.folder() + "/absent", kMiB});
  expect_refusal(rig, "absent' holds none");
  rig.options.disks = {both[1], rig.options.disks[1], both[0]};
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 64, kValue), 64);

  rig.stop();
  rig.options.disks = {both[1]};
  EXPECT_EQ(must(disk::accept_drives(folders_of(rig))), 1);
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 64, kValue), 32);
  rig.options.disks = both;
  expect_refusal(rig, "no longer");
  must(disk::reset_drive(both[0].folder));
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 64, kValue), 32);
}

TEST(DiskStart, RefusesAForeignDriveAndAnOldCopy) {
  DiskRig rig(kMiB, DiskIo::kAuto, 2);
  DiskRig other(kMiB);
  rig.put_values(0, 8, kValue, Pin::kHard);
  for (int run = 0; run < 3; ++run) other.restart();
  other.stop();
  rig.options.disks.push_back(other.options.disks[0]);
  expect_refusal(rig, "belongs to another node");

  const std::string copy = rig.folder() + "/copy";
  std::filesystem::copy(rig.options.disks[1].folder, copy);
  rig.options.disks[2].folder = copy;
  expect_refusal(rig, "is a copy of");
  rig.options.disks.pop_back();
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 8, kValue), 8);
  rig.options.disks[1].folder = copy;
  expect_refusal(rig, "an earlier run");
}

TEST(DiskStart, DistinguishesAMovedDriveFromADeletedOne) {
  namespace fs = std::filesystem;
  DiskRig rig(kMiB);
  const std::string mount = rig.folder() + "/mount";
  const std::string away = rig.folder() + "/away";
  rig.options.disks[0].folder = mount + "/tiffin";
  rig.restart();
  put(rig.client(), "key", "old");
  rig.stop();
  for (const std::string& moved : {mount, mount + "/tiffin"}) {
    fs::rename(moved, away);
    expect_refusal(rig, "is missing");
    fs::create_directory(moved);
    expect_refusal(rig, "is missing");
    fs::rename(away, moved);
  }

  fs::rename(mount, away);
  EXPECT_EQ(must(disk::accept_drives(folders_of(rig))), 0);
  rig.restart();
  rig.stop();
  fs::remove_all(mount);
  fs::rename(away, mount);
  expect_refusal(rig, "values that were removed since");
  EXPECT_EQ(must(disk::accept_drives(folders_of(rig))), 1);
  rig.restart();
  EXPECT_EQ(get(rig.client(), "key"), "old");

  rig.stop();
  fs::remove_all(mount);
  rig.restart();
  EXPECT_EQ(rig->stat("objects"), 0);
}

TEST(DiskStart, OneCorruptHeaderOrNamespaceRecordLosesNoObject) {
  DiskRig rig(kMiB);
  put(must(rig.client().in_namespace("precious")), "key", "value", {.pin = Pin::kHard});
  const auto is_kept = [&] {
    rig.restart();
    const bool kept = get(must(rig.client().in_namespace("precious")), "key") == "value";
    rig.stop();
    return kept;
  };
  ASSERT_TRUE(is_kept());
  for (const char* name : {"records", "payloads", "records"}) {
    patch_file(rig.file(name), 0, std::string(disk::kPageBytes, '\0'));
    EXPECT_TRUE(is_kept()) << name;
  }
  const auto names = [&] {
    const std::string records = read_file(rig.file("records"));
    return std::pair(records.find("precious"), records.rfind("precious"));
  };
  EXPECT_NE(names().first / disk::kPageBytes, names().second / disk::kPageBytes);
  patch_file(rig.file("records"), names().first, "q");
  EXPECT_TRUE(is_kept());
  patch_file(rig.file("records"), names().second, "q");
  EXPECT_TRUE(is_kept());

  const auto [first, second] = names();
  for (const std::size_t at : {first, second}) patch_file(rig.file("records"), at, "q");
  expect_refusal(rig, "the record of a namespace that has hard pins is damaged");
  patch_file(rig.file("records"), first, "p");
  EXPECT_TRUE(is_kept());
}

TEST(DiskStart, LostHeadersOrHardPinPayloadsRequireAnOperatorCommand) {
  DiskRig rig(kMiB);
  rig.put_values(0, 4, kValue, Pin::kHard);
  rig.stop();
  for (const char* name : {"records", "payloads"}) patch_file(rig.file(name), 0, "damage");
  expect_refusal(rig, "has lost its header");
  must(disk::accept_drives(folders_of(rig)));
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 4, kValue), 4);

  rig.stop();
  std::filesystem::resize_file(rig.file("payloads"), disk::kPageBytes + kValue);
  expect_refusal(rig, "too short");
  EXPECT_EQ(must(disk::repair_drive(rig.options.disks[0].folder)), 3);
  rig.restart();
  EXPECT_EQ(rig.count_values(0, 4, kValue), 1);
}

TEST(DiskStart, ALateStartUpFailureChangesNoFile) {
  DiskRig rig(2 * kMiB);
  rig.put_values(0, 100, 5000);
  rig.put_values(100, 200, 5000, Pin::kHard);
  rig.options.max_objects = 64;
  rig.options.disks[0].size_bytes = kMiB;
  expect_refusal(rig, "None was lost");
}

// Format 1 has the first 64 bytes of the header, and only the records file's copy has a run id.
void downgrade_to_format_1(SimulatedDisk& disk, const DiskRig& rig, std::size_t drive) {
  const std::string records = disk.bytes_of(rig.file("records", drive));
  disk::Header stamped = disk::decode_header(std::as_bytes(std::span(records))).value();
  stamped.format = 1;
  for (const auto& [name, header] :
       {std::pair("records", stamped), std::pair("payloads", disk::Header{.format = 1})}) {
    std::string page = disk::encode(header);
    page.resize(disk::kPageBytes);
    disk.overwrite(rig.file(name, drive), 0, page);
  }
}

TEST(DiskStart, AKillAtAnyPointOfAMigrationOrOfAddingADriveLosesNothing) {
  for (const bool migrates : {true, false}) {
    SimulatedDisk disk;
    DiskRig rig(kMiB, DiskIo::kAuto, 2, &disk);
    rig.put_values(0, 20, kValue, Pin::kHard);
    ASSERT_GT(disk.bytes_of(rig.file("records", 1)).size(), disk::kPageBytes);
    must(rig.client().remove("7"));
    rig.stop();
    for (std::size_t drive = 0; migrates && drive < 2; ++drive)
      downgrade_to_format_1(disk, rig, drive);
    rig.options.disks.insert(rig.options.disks.begin(), {rig.folder() + "/added", kMiB});
    disk.record_crashes(1);
    rig.restart();
    const auto crashes = disk.take_crashes();
    EXPECT_GT(crashes.size(), 40);
    for (std::size_t point = 0; point < crashes.size(); ++point) {
      // Each snapshot stands for a separate host, so clear the known-folder entries.
      rig.stop();
      for (const std::string& folder : folders_of(rig)) must(disk::release_folder(folder));
      rig.restart_on(*crashes[point]);
      ASSERT_EQ(rig->stat("hard_pinned_objects"), 19) << "point " << point;
      EXPECT_EQ(rig.count_values(0, 10, kValue), 9);
    }
    rig.options.disks.pop_back();
    EXPECT_THAT(rig.refusal(), HasSubstr("1 of this node's 3 drives is missing"));
  }
}

TEST(DiskStart, AKillAtAnyPointOfShrinkingLosesNoHardPin) {
  SimulatedDisk disk;
  DiskRig rig(2 * kMiB, DiskIo::kAuto, 1, &disk);
  rig.put_values(0, 20, kValue);
  rig.put_values(20, 22, kValue, Pin::kHard);
  rig.put_values(22, 24, 500, Pin::kHard);
  rig.stop();
  rig.options.disks[0].size_bytes = kMiB;
  disk.record_crashes(2);
  rig.restart();
  const auto crashes = disk.take_crashes();
  for (std::size_t point = 0; point < crashes.size(); ++point) {
    rig.restart_on(*crashes[point]);
    EXPECT_EQ(rig.count_values(20, 22, kValue) + rig.count_values(22, 24, 500), 4) << point;
  }
  rig.stop();
}

}  // namespace
}  // namespace tiffin::test

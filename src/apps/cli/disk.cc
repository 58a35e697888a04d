// Implements `tiffin disk`. A starting node refuses to discard data, so an operator does that
// explicitly with these commands.
#include <memory>

#include "apps/cli/commands.h"
#include "storage/disk/maintenance.h"
#include "util/errors.h"

namespace tiffin::cli {
namespace {

using DiskFolders = std::vector<std::string>;

Status accept_disks(const DiskFolders& folders) {
  TIFFIN_LET(drives, disk::accept_drives(folders));
  fmt::print("accepted: {} with a drive, {} empty\n", drives, folders.size() - drives);
  return {};
}

Status detach_disks(const DiskFolders& folders) {
  TIFFIN_TRY(disk::detach_drives(folders));
  fmt::print("detached: the node may now run alone, or join another cluster\n");
  return {};
}

Status repair_disks(const DiskFolders& folders) {
  for (const std::string& folder : folders) {
    TIFFIN_LET(erased, disk::repair_drive(folder));
    fmt::print("{}: {} damaged records erased\n", printable(folder), erased);
  }
  return {};
}

Status reset_disks(const DiskFolders& folders) {
  for (const std::string& folder : folders) {
    TIFFIN_TRY(disk::reset_drive(folder));
    fmt::print("{}: emptied\n", printable(folder));
  }
  return {};
}

}  // namespace

void add_disk_commands(CLI::App& app, Status& status) {
  CLI::App& group = *app.add_subcommand("disk", "Maintain drives that no node is using");
  group.require_subcommand(1);
  const auto add = [&](const char* name, const char* help, Status (*run)(const DiskFolders&)) {
    auto folders = std::make_shared<DiskFolders>();
    CLI::App& command = *group.add_subcommand(name, help);
    command.add_option("folders", *folders, "The folders that are given to --disk")->required();
    command.callback([folders, run, &status] { status = run(*folders); });
  };
  add("accept", "Make these folders the node's full set of drives, and forget missing drives",
      accept_disks);
  add("detach", "Let a cluster member's drives run alone, or join another cluster", detach_disks);
  add("repair", "Erase the records that are corrupt or unreadable", repair_disks);
  add("reset", "Delete all data in these folders", reset_disks);
}

}  // namespace tiffin::cli

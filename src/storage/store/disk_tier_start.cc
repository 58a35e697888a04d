// Implements the two steps of the disk tier's start-up.
#include <algorithm>

#include "storage/disk/drive_set.h"
#include "storage/disk/folder_lock.h"
#include "storage/disk/known_folders.h"
#include "storage/store/disk_tier.h"
#include "util/log.h"
#include "util/random.h"

namespace tiffin::store {
namespace {

DiskIdentity next_disk_identity(const disk::Header& latest, bool clustered) {
  const bool is_new_identity = clustered && latest.identity == 0;
  const std::uint64_t run_id = clustered && !is_new_identity
                                   ? disk::checksum(std::as_bytes(std::span(&latest.run_id, 1)))
                                   : random_uint64();
  return {.identity =
              is_new_identity ? static_cast<std::uint32_t>(random_uint64() | 1U) : latest.identity,
          .is_new_identity = is_new_identity,
          .previous_run_id = latest.run_id,
          .run_id = run_id | 1U,
          .cluster = std::string(latest.cluster_name()),
          .is_detached = latest.detached != 0,
          .ran_standalone = latest.ran_standalone != 0};
}

// Without its cluster, a member would serve values that the cluster has since removed.
Status check_may_run_standalone(std::span<const disk::Folder> folders, const disk::Header& latest) {
  if (latest.identity == 0 || latest.detached != 0) return {};
  const std::string_view name = latest.cluster_name();
  return invalid(
      "'{}' belongs to a member of {}; start the node with its --etcd, or release the drives with "
      "`tiffin disk detach {}`. Nothing was changed",
      printable(folders[0].path),
      name.empty() ? "a cluster" : fmt::format("the cluster '{}'", printable(name)),
      disk::as_arguments(folders));
}

}  // namespace

Status DiskTier::prepare(const NodeOptions& options) {
  if (options.disks.size() > kMaxDisks) {
    return invalid("there are {} disks and the limit is {}", options.disks.size(), kMaxDisks);
  }
  TIFFIN_LET(event_fd, EventFd::create());
  event_fd_ = std::move(event_fd);
  if (options.disks.empty()) return {};
  phase_ = Phase::kPrepared;
  placement_.align_for_direct_io();

  std::vector<std::string> paths;
  for (const DiskOptions& disk : options.disks) {
    TIFFIN_TRY(disk::Drive::check_size(disk.size_bytes));
    paths.push_back(disk.folder);
  }
  disk::FileSystem& files =
      options.file_system != nullptr ? *options.file_system : disk::real_file_system();
  TIFFIN_LET(folders, disk::Folder::inspect(paths, files));
  TIFFIN_LET(latest, disk::latest_header(folders));
  TIFFIN_TRY(disk::check_set_is_complete(folders, latest));
  has_host_folders_ = files.has_host_folders();
  if (has_host_folders_) TIFFIN_TRY(disk::check_known_folders(folders, latest.set_id));
  if (!options.network.is_pooled()) TIFFIN_TRY(check_may_run_standalone(folders, latest));
  latest_ = latest;
  disk_identity_ = next_disk_identity(latest, options.network.is_pooled());

  std::vector<disk::RecoveryScan> scans;
  for (disk::Folder& folder : folders) {
    TIFFIN_LET(drive, disk::Drive::open(options.disks[drives_.size()], files, folder));
    TIFFIN_TRY(drive->start(event_fd_));
    drives_.push_back(std::move(drive));
    corrupt_at_start_.push_back(folder.scan.corrupt_count);
    scans.push_back(std::move(folder.scan));
  }
  catalog_.tiers().policy_of(Tier::kDisk).set_capacity_hint(capacity_bytes());
  TIFFIN_LET(relocations, restore(restore_context(), std::move(scans)));
  relocations_ = std::move(relocations);
  return {};
}

Status DiskTier::commit_start(std::string_view cluster) {
  if (!exists()) return {};
  disk::Header next = latest_;
  next.identity = disk_identity_.identity;
  next.run_id = disk_identity_.run_id;
  next.ran_standalone = cluster.empty() && disk_identity_.identity != 0 ? 1 : 0;
  if (!cluster.empty()) {
    next.detached = 0;
    next.cluster = {};
    cluster.copy(next.cluster.data(), next.cluster.size());
  }
  std::vector<disk::DriveFiles*> files;
  for (const auto& drive : drives_) files.push_back(&drive->files());
  // This also syncs what a killed node left in the page cache, before any record is erased.
  TIFFIN_TRY(disk::write_set_headers(files, latest_, next));

  phase_ = Phase::kCommitting;
  const auto sync = [this] {
    return run_until_done([this](Callback callback) {
      durability_.after_sync([this, callback = std::move(callback)] { callback(check_drives()); });
    });
  };
  Status recorded = sync();
  if (recorded.ok())
    recorded = relocate_records(restore_context(), std::exchange(relocations_, {}), sync);
  if (recorded.ok()) {
    finish_start();
    recorded = sync();
  }
  phase_ = recorded.ok() ? Phase::kRunning : Phase::kPrepared;
  event_fd_.notify();
  return recorded;
}

void DiskTier::finish_start() {
  for (std::size_t number = 0; number < drives_.size(); ++number) {
    disk::Drive& drive = *drives_[number];
    const std::string folder = printable(drive.options().folder);
    const std::string size = format_size(drive.options().size_bytes);
    if (has_host_folders_) disk::write_pid_file(drive.options().folder);
    // Relocated values have already been written to the open shared page.
    drive.allocator().close_page();
    if (!drive.set_file_sizes()) {
      log_warning(
          "the file system of '{}' could not reserve {}, so writes will fail when it is full; free "
          "some space, or lower the size",
          folder, size);
    }
    const Status remembered =
        has_host_folders_ ? disk::record_folder(drive.options().folder, drive.files().header)
                          : Status();
    if (!remembered.ok()) {
      log_warning(
          "a later start cannot detect whether '{}' is unmounted; set XDG_STATE_HOME to a folder "
          "on another drive ({})",
          folder, remembered.error().message);
    }
    const std::uint64_t corrupt = corrupt_at_start_[number];
    log_info("disk '{}': {} of {} used; {}{}", folder, format_size(drive.allocator().used_bytes()),
             size, drive.io_method(),
             corrupt > 0 ? fmt::format("; {} damaged headers or records", corrupt) : "");
  }
}

}  // namespace tiffin::store

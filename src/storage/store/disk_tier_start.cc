// Implements the steps of the disk tier's start-up.
#include <algorithm>

#include "storage/disk/drive_set.h"
#include "storage/disk/folder_lock.h"
#include "storage/disk/known_folders.h"
#include "storage/store/disk_tier.h"
#include "util/log.h"
#include "util/random.h"
#include "util/thread_pool.h"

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

disk::FileSystem& file_system_of(const NodeOptions& options) {
  return options.file_system != nullptr ? *options.file_system : disk::real_file_system();
}

std::vector<std::string> folders_of(const NodeOptions& options) {
  std::vector<std::string> folders;
  for (const DiskOptions& disk : options.disks) folders.push_back(disk.folder);
  return folders;
}

void reserve_space(disk::Drive& drive) {
  if (drive.set_file_sizes()) return;
  log_warning(
      "the file system of '{}' could not reserve {}, so writes will fail when it is full; free "
      "some space, or lower the size",
      printable(drive.options().folder), format_size(drive.options().size_bytes));
}

void remember_folder(disk::Drive& drive) {
  disk::write_pid_file(drive.options().folder);
  const Status remembered = disk::record_folder(drive.options().folder, drive.files().header);
  if (remembered.ok()) return;
  log_warning(
      "a later start cannot detect whether '{}' is unmounted; set XDG_STATE_HOME to a folder on "
      "another drive ({})",
      printable(drive.options().folder), remembered.error().message);
}

}  // namespace

Status DiskTier::open(const NodeOptions& options) {
  if (options.disks.size() > kMaxDisks) {
    return invalid("there are {} disks and the limit is {}", options.disks.size(), kMaxDisks);
  }
  TIFFIN_LET(event_fd, EventFd::create());
  event_fd_ = std::move(event_fd);
  if (options.disks.empty()) return {};
  std::uint64_t capacity = 0;
  for (const DiskOptions& disk : options.disks) {
    TIFFIN_TRY(disk::Drive::check_size(disk.size_bytes));
    capacity += disk.size_bytes;
  }
  exists_ = true;
  has_host_folders_ = file_system_of(options).has_host_folders();
  phase_ = Phase::kRestoring;
  placement_.align_for_direct_io();
  writes_.set_min_speed(options.disk_min_speed);
  if (options.disk_compression) {
    writes_.enable_compression(
        write_buffers_.emplace(options.disks.size() * disk::kMaxCompressedValueBytes));
  }
  Tiers& tiers = catalog_.tiers();
  tiers.policy_of(Tier::kDisk).set_capacity_hint(capacity);
  tiers.watch(writes_.backlog());
  if (options.disk_admission == DiskAdmission::kAdaptive)
    tiers.watch(admission_.emplace(objects_, capacity));
  return {};
}

Status DiskTier::prepare(const NodeOptions& options, const LockSharing& lock) {
  if (!exists()) return {};
  Drives drives;
  disk::Header latest;
  Result<RestorePlan> scanned = RestorePlan{};
  lock.without_lock([&] { scanned = scan_drives(options, drives, latest); });
  TIFFIN_LET(plan, std::move(scanned));
  if (options.disk_compression ||
      std::ranges::any_of(plan.drives, &DrivePlan::has_compressed_values)) {
    TIFFIN_TRY(codec_threads_.start(drives.size()));
  }
  drives_ = std::move(drives);
  latest_ = latest;
  disk_identity_ = next_disk_identity(latest, options.network.is_pooled());
  for (const DrivePlan& drive : plan.drives) corrupt_at_start_.push_back(drive.scan.corrupt_count);
  TIFFIN_LET(relocations, restore(restore_context(), plan, lock));
  relocations_ = std::move(relocations);
  // Unmapping the records of large drives takes a while.
  lock.without_lock([&] { plan = {}; });
  return {};
}

// It runs without the store's lock, and so changes no member.
Result<RestorePlan> DiskTier::scan_drives(const NodeOptions& options, Drives& drives,
                                          disk::Header& latest) {
  disk::FileSystem& files = file_system_of(options);
  TIFFIN_LET(folders, disk::Folder::inspect(folders_of(options), files));
  TIFFIN_LET(newest, disk::latest_header(folders));
  latest = newest;
  TIFFIN_TRY(disk::check_set_is_complete(folders, latest));
  if (has_host_folders_) TIFFIN_TRY(disk::check_known_folders(folders, latest.set_id));
  if (!options.network.is_pooled()) TIFFIN_TRY(check_may_run_standalone(folders, latest));
  std::vector<disk::RecoveryScan> scans;
  for (disk::Folder& folder : folders) {
    TIFFIN_LET(drive, disk::Drive::open(options.disks[drives.size()], files, folder));
    TIFFIN_TRY(drive->start(event_fd_));
    drives.push_back(std::move(drive));
    scans.push_back(std::move(folder.scan));
  }
  return plan_restore(drives, std::move(scans));
}

DiskTier::Preview DiskTier::preview(const NodeOptions& options) {
  disk::Header latest;
  for (const std::string& folder : folders_of(options)) {
    const std::optional<disk::Header> header = disk::peek_header(folder, file_system_of(options));
    if (!header || header->has_no_pinned_blocks == 0) return {.may_have_pinned_blocks = true};
    if (header->run_count > latest.run_count) latest = *header;
  }
  return {.identity = next_disk_identity(latest, options.network.is_pooled())};
}

Status DiskTier::commit_start(std::string_view cluster, const LockSharing& lock) {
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
  Status recorded;
  lock.without_lock([&] { recorded = disk::write_set_headers(files, latest_, next); });
  TIFFIN_TRY(recorded);

  phase_ = Phase::kCommitting;
  const auto begin_sync = [this](Callback callback) {
    durability_.after_sync([this, callback = std::move(callback)] { callback(check_drives()); });
  };
  const auto sync = [&] { return run_until_done(begin_sync, lock); };
  recorded = sync();
  if (recorded.ok())
    recorded = relocate_records(restore_context(), std::exchange(relocations_, {}), lock, sync);
  if (recorded.ok()) {
    finish_start(lock);
    recorded = sync();
  }
  phase_ = recorded.ok() ? Phase::kRunning : Phase::kRestoring;
  event_fd_.notify();
  return recorded;
}

void DiskTier::finish_start(const LockSharing& lock) {
  lock.without_lock([&] {
    in_parallel(drives_.size(), [&](std::size_t number) { reserve_space(*drives_[number]); });
    for (const auto& drive : drives_) {
      if (has_host_folders_) remember_folder(*drive);
    }
  });
  for (std::size_t number = 0; number < drives_.size(); ++number) {
    disk::Drive& drive = *drives_[number];
    // Relocated values have already been written to the open shared page.
    drive.allocator().close_page();
    const std::uint64_t corrupt = corrupt_at_start_[number];
    log_info("disk '{}': {} of {} used; {}{}", printable(drive.options().folder),
             format_size(drive.allocator().used_bytes()), format_size(drive.options().size_bytes),
             drive.io_method(),
             corrupt > 0 ? fmt::format("; {} damaged headers or records", corrupt) : "");
  }
}

}  // namespace tiffin::store

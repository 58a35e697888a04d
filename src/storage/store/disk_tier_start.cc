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

Lineage lineage_after(const disk::Header& latest, bool pooled) {
  const bool is_newcomer = pooled && latest.identity == 0;
  const std::uint64_t run = pooled && !is_newcomer
                                ? disk::checksum(std::as_bytes(std::span(&latest.run, 1)))
                                : random_word();
  return {
      .identity = is_newcomer ? static_cast<std::uint32_t>(random_word() | 1U) : latest.identity,
      .is_newcomer = is_newcomer,
      .previous_run = latest.run,
      .run = run | 1U,
      .cluster = std::string(latest.cluster_name()),
      .is_detached = latest.detached != 0,
      .ran_alone = latest.ran_alone != 0};
}

// Without its cluster, a member would serve values that the cluster has since removed.
Status check_may_run_alone(std::span<const disk::Folder> folders, const disk::Header& latest) {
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
  TIFFIN_LET(bell, Bell::create());
  bell_ = std::move(bell);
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
  TIFFIN_TRY(disk::check_set_is_whole(folders, latest));
  TIFFIN_TRY(disk::check_known_folders(folders, latest.set));
  if (!options.network.is_pooled()) TIFFIN_TRY(check_may_run_alone(folders, latest));
  latest_ = latest;
  lineage_ = lineage_after(latest, options.network.is_pooled());

  std::vector<disk::Survey> surveys;
  for (disk::Folder& folder : folders) {
    TIFFIN_LET(drive, disk::Drive::open(options.disks[drives_.size()], files, folder));
    TIFFIN_TRY(drive->start(bell_));
    drives_.push_back(std::move(drive));
    damaged_at_start_.push_back(folder.survey.damaged);
    surveys.push_back(std::move(folder.survey));
  }
  catalog_.tiers().policy_of(Tier::kDisk).expect(capacity_bytes());
  TIFFIN_LET(strays, restore(restore_context(), std::move(surveys)));
  strays_ = std::move(strays);
  return {};
}

Status DiskTier::record_start(std::string_view cluster) {
  if (!exists()) return {};
  disk::Header next = latest_;
  next.identity = lineage_.identity;
  next.run = lineage_.run;
  next.ran_alone = cluster.empty() && lineage_.identity != 0 ? 1 : 0;
  if (!cluster.empty()) {
    next.detached = 0;
    next.cluster = {};
    cluster.copy(next.cluster.data(), next.cluster.size());
  }
  std::vector<disk::DriveFiles*> files;
  for (const auto& drive : drives_) files.push_back(&drive->files());
  // This also syncs what a killed node left in the page cache, before any record is erased.
  TIFFIN_TRY(disk::stamp_set(files, latest_, next));

  phase_ = Phase::kRecording;
  const auto sync = [this] {
    return await([this](Then then) {
      durability_.after_sync([this, then = std::move(then)] { then(check_drives()); });
    });
  };
  Status recorded = sync();
  if (recorded.ok()) recorded = move_strays(restore_context(), std::exchange(strays_, {}), sync);
  if (recorded.ok()) {
    finish_start();
    recorded = sync();
  }
  phase_ = recorded.ok() ? Phase::kRunning : Phase::kPrepared;
  bell_.ring();
  return recorded;
}

void DiskTier::finish_start() {
  for (std::size_t number = 0; number < drives_.size(); ++number) {
    disk::Drive& drive = *drives_[number];
    const std::string folder = printable(drive.options().folder);
    const std::string size = format_size(drive.options().size_bytes);
    disk::sign_folder(drive.options().folder);
    // Relocated values have already been written to the open shared page.
    drive.space().close_page();
    if (!drive.set_file_sizes()) {
      log_warning(
          "the file system of '{}' could not reserve {}, so writes will fail when it is full; free "
          "some space, or lower the size",
          folder, size);
    }
    const Status remembered = disk::remember_folder(drive.options().folder, drive.files().header);
    if (!remembered.ok()) {
      log_warning(
          "a later start cannot detect whether '{}' is unmounted; set XDG_STATE_HOME to a folder "
          "on "
          "another drive ({})",
          folder, remembered.error().message);
    }
    const std::uint64_t damaged = damaged_at_start_[number];
    log_info("disk '{}': {} of {} used; {}{}", folder, format_size(drive.space().used_bytes()),
             size, drive.io_method(),
             damaged > 0 ? fmt::format("; {} damaged headers or records", damaged) : "");
  }
}

}  // namespace tiffin::store

// Checks the disk tier's folders and io_uring.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "apps/doctor/checks.h"
#include "storage/disk/drive.h"
#include "storage/disk/io_queue.h"
#include "storage/disk/recovery_scan.h"
#include "util/sizes.h"

namespace tiffin::doctor {
namespace {

namespace fs = std::filesystem;

Status try_io_uring() {
  TIFFIN_LET(file, disk::real_file_system().open("/proc/self/exe", disk::OpenMode::kExisting));
  if (!file) return fail(Code::kUnavailable, "it cannot be tried; mount /proc");
  TIFFIN_LET(completion_event, EventFd::create());
  TIFFIN_LET(submission_event, EventFd::create());
  disk::IoQueue queue(completion_event, std::move(submission_event));
  queue.close();
  TIFFIN_TRY(disk::start_uring_engine(queue, *file));
  return {};
}

// Uses an unnamed file, which is deleted when its descriptor is closed.
Result<bool> try_direct_io(const fs::path& folder) {
  TIFFIN_LET(temp_file, Fd::open("try O_DIRECT on a temporary file", [&] {
               return ::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
             }));
  TIFFIN_LET(file, disk::real_file_system().open(fmt::format("/proc/self/fd/{}", temp_file.get()),
                                                 disk::OpenMode::kDirect));
  return file->is_direct();
}

// Reads /proc/locks, because trying to take the lock could make a starting node fail.
std::optional<std::uint64_t> find_lock_owner(const struct stat& folder) {
  const std::string wanted =
      fmt::format(" {:02x}:{:02x}:{} ", major(folder.st_dev), minor(folder.st_dev), folder.st_ino);
  std::ifstream locks("/proc/locks");
  for (std::string line; std::getline(locks, line);) {
    const std::size_t position = line.find(wanted);
    if (position != std::string::npos)
      return std::strtoull(&line[line.rfind(' ', position - 1)], nullptr, 10);
  }
  return std::nullopt;
}

// Returns the bytes that the folder's files already occupy. Fails if a node could not use them.
Result<std::uint64_t> inspect_files(const fs::path& folder) {
  std::uint64_t allocated_bytes = 0;
  for (const std::string_view name : {disk::kRecordsName, disk::kPayloadsName}) {
    const std::string path = folder / name;
    struct stat found{};
    if (::stat(path.c_str(), &found) != 0) continue;
    if (::access(path.c_str(), R_OK | W_OK) != 0)
      return errno_error(fmt::format("write '{}'", printable(path)));
    // Without a records file, the scan reads only the header.
    TIFFIN_LET(file, disk::real_file_system().open(path, disk::OpenMode::kExisting));
    TIFFIN_TRY(disk::RecoveryScan::run(folder, nullptr, file.get()));
    allocated_bytes += static_cast<std::uint64_t>(found.st_blocks) * 512;
  }
  return allocated_bytes;
}

// Returns why the file system is a poor place for a cache, or null.
const char* file_system_drawback(const struct statfs& system) {
  switch (static_cast<std::uint32_t>(system.f_type)) {
    case TMPFS_MAGIC:
    case RAMFS_MAGIC:
      return "is in memory (tmpfs), which the memory check does not count";
    case OVERLAYFS_SUPER_MAGIC:
      return "is in a container's own layer (overlay), which is deleted with the container";
    case NFS_SUPER_MAGIC:
      return "is on NFS, so every read crosses the network";
    default:
      return nullptr;
  }
}

class DiskChecks {
 public:
  DiskChecks(const CheckContext& context, Findings& findings)
      : context_(context), findings_(findings) {}

  void check(const DiskOptions& disk) {
    printable_folder_ = printable(disk.folder);
    if (const Status usable = check_folder(disk); !usable.ok()) {
      findings_.push_back(make_finding("disk", Level::kFailure, usable.error(),
                                       "choose a folder that the node's user can write to"));
    }
  }

 private:
  void add(Level level, std::string_view text, std::string remedy = {}) {
    findings_.push_back(
        {"disk", level, fmt::format("'{}' {}", printable_folder_, text), std::move(remedy)});
  }

  Status check_folder(const DiskOptions& disk) {
    TIFFIN_TRY(disk::Drive::check_size(disk.size_bytes));
    std::error_code failure;
    const fs::path folder = fs::weakly_canonical(fs::absolute(disk.folder, failure), failure);
    if (failure) return invalid("cannot reach '{}': {}", printable_folder_, failure.message());
    if (!folders_.insert(folder / "").second)
      return invalid("the folder '{}' is given twice; give one for each drive", printable_folder_);
    // The node creates missing folders, so check the nearest one that exists.
    fs::path nearest = folder;
    while (nearest.has_relative_path() && !fs::exists(nearest, failure))
      nearest = nearest.parent_path();
    struct stat found{};
    struct statfs system{};
    if (::access((nearest / ".").c_str(), W_OK | X_OK) != 0 ||
        ::stat(nearest.c_str(), &found) != 0 || ::statfs(nearest.c_str(), &system) != 0) {
      return errno_error(fmt::format("write in '{}'", printable(nearest.string())));
    }
    if (const auto owner_pid = nearest == folder ? find_lock_owner(found) : std::nullopt;
        owner_pid && !(context_.running_node && context_.running_node->pid == *owner_pid)) {
      return invalid("another process (pid {}) is using '{}'; stop it, or choose another folder",
                     *owner_pid, printable_folder_);
    }
    TIFFIN_LET(allocated_bytes, inspect_files(folder));
    check_free_space(disk.size_bytes, allocated_bytes, found.st_dev, system);
    if (const char* const drawback = file_system_drawback(system))
      add(Level::kWarning, drawback, "give a folder on a local SSD, with ext4 or XFS");
    if (disk.io != DiskIo::kBuffered) check_direct_io(nearest);
    return {};
  }

  void check_free_space(std::uint64_t size, std::uint64_t allocated_bytes, dev_t device,
                        const struct statfs& system) {
    const std::uint64_t free = system.f_bavail * static_cast<std::uint64_t>(system.f_frsize);
    const auto [reserved, is_first] = reserved_.try_emplace(device);
    if (!is_first) {
      add(Level::kWarning, "shares its file system with an earlier --disk",
          "give one folder for each drive");
    }
    const std::uint64_t available_bytes = free - std::min(free, reserved->second) + allocated_bytes;
    reserved->second += size - std::min(size, allocated_bytes);
    // ramfs has no size.
    if (size <= available_bytes || system.f_blocks == 0) {
      add(Level::kOk, fmt::format("has room for {}", format_size(size)));
    } else {
      add(Level::kFailure,
          fmt::format("has room for {} of {}, so writes would fail", format_size(available_bytes),
                      format_size(size)),
          "free some space, or lower --disk-size");
    }
  }

  void check_direct_io(const fs::path& folder) {
    const Result<bool> direct = try_direct_io(folder);
    if (!direct.ok()) {
      add(Level::kNote, direct.error().message, "see disk_io in `tiffin stats` once the node runs");
    } else if (*direct) {
      add(Level::kOk, "supports O_DIRECT");
    } else {
      add(Level::kWarning, "refuses O_DIRECT, so values would also fill the page cache",
          "give a folder on ext4 or XFS");
    }
  }

  const CheckContext& context_;
  Findings& findings_;
  std::string printable_folder_;
  std::set<fs::path> folders_;
  std::map<dev_t, std::uint64_t> reserved_;  // Space that earlier folders will still need.
};

}  // namespace

Finding check_io_uring(const NodeOptions& options) {
  const Status tried = try_io_uring();
  if (tried.ok()) return {"io_uring", Level::kOk, "it works"};
  const bool wanted = !options.disks.empty() && options.disks[0].io == DiskIo::kAuto;
  return make_finding(
      "io_uring", wanted ? Level::kWarning : Level::kNote, tried.error(),
      "a disk would use threads instead; to avoid that, allow the io_uring calls in "
      "the container's seccomp profile, and set kernel.io_uring_disabled=0");
}

void check_disks(const CheckContext& context, Findings& findings) {
  if (context.options.disks.empty())
    findings.push_back(
        {"disk", Level::kOk, "none is given, so the cache is lost when the node stops"});
  DiskChecks checks(context, findings);
  for (const DiskOptions& disk : context.options.disks) checks.check(disk);
}

}  // namespace tiffin::doctor

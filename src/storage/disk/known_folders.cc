#include "storage/disk/known_folders.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/vfs.h>

#include <linux/magic.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <sstream>

#include "storage/disk/drive_set.h"
#include "util/errors.h"
#include "util/paths.h"

namespace tiffin::disk {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxPreviousSets = 16;
// Above this many entries, those of deleted folders are removed.
constexpr std::size_t kPruneAboveEntries = 512;

struct Mount {
  bool operator==(const Mount&) const = default;

  std::string point;
  std::uint64_t file_system = 0;
};

struct KnownFolder {
  std::string path;
  std::uint64_t set = 0;
  std::uint32_t drive = 0;
  bool is_released = false;
  Mount mount;
  std::vector<std::uint64_t> inodes;         // Of the folder and each of its ancestors.
  std::vector<std::uint64_t> previous_sets;  // The sets that the folder held before, latest first.
};

std::string hex_digest(std::string_view text) {
  return fmt::format("{:016x}", checksum(std::as_bytes(std::span(text))));
}

// The path includes the host, as hosts often share a home folder and have the same drive paths.
Result<fs::path> entry_path(const std::string& folder) {
  TIFFIN_LET(state, state_folder());
  utsname host{};
  ::uname(&host);
  return fs::path(state) / "drives" / hex_digest(host.nodename) / hex_digest(folder);
}

std::string text_of_entry(const KnownFolder& known) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::quoted(known.path) << '\n'
       << known.set << ' ' << known.drive << ' ' << known.is_released << '\n'
       << std::quoted(known.mount.point) << ' ' << known.mount.file_system << '\n';
  for (const auto* numbers : {&known.inodes, &known.previous_sets}) {
    text << numbers->size();
    for (const std::uint64_t number : *numbers) text << ' ' << number;
    text << '\n';
  }
  return text.str();
}

std::optional<KnownFolder> read_entry(const fs::path& path) {
  std::ifstream text(path);
  text.imbue(std::locale::classic());
  KnownFolder known;
  text >> std::quoted(known.path) >> known.set >> known.drive >> known.is_released >>
      std::quoted(known.mount.point) >> known.mount.file_system;
  for (auto* numbers : {&known.inodes, &known.previous_sets}) {
    std::size_t count = 0;
    text >> count;
    for (std::uint64_t number = 0; numbers->size() < count && text >> number;)
      numbers->push_back(number);
  }
  return text ? std::optional(std::move(known)) : std::nullopt;
}

Status write_entry(const fs::path& path, const KnownFolder& known) {
  TIFFIN_TRY(make_folder(path.parent_path()));
  const std::string text = text_of_entry(known);
  const std::string draft = path.string() + ".new";
  TIFFIN_LET(file, real_file_system().open(draft, OpenMode::kBuffered));
  if (file->resize(0) && file->write(text, 0) && file->sync() &&
      ::rename(draft.c_str(), path.c_str()) == 0 && sync_folder_of(path)) {
    return {};
  }
  return errno_error(fmt::format("write '{}'", printable(path.string())));
}

bool is_mount_point(const fs::path& path) {
  struct statx own{};
  struct statx parent{};
  ::statx(AT_FDCWD, path.c_str(), 0, 0, &own);
  ::statx(AT_FDCWD, path.parent_path().c_str(), 0, 0, &parent);
  return (own.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0 ||
         own.stx_dev_major != parent.stx_dev_major || own.stx_dev_minor != parent.stx_dev_minor;
}

// Returns the mount that contains the folder, or would contain it if it were created.
Mount mount_of(fs::path path) {
  std::error_code absent;
  while (path.has_relative_path() && !fs::exists(path, absent)) path = path.parent_path();
  path = fs::canonical(path, absent);
  struct statfs system{};
  ::statfs(path.c_str(), &system);
  while (path.has_relative_path() && !is_mount_point(path)) path = path.parent_path();
  // A tmpfs gets a new id at each boot, and the old one cannot come back, so its id is ignored.
  return {path, system.f_type == TMPFS_MAGIC ? 0 : std::bit_cast<std::uint64_t>(system.f_fsid)};
}

bool holds_drive(const fs::path& folder, const KnownFolder& known) {
  const auto file = real_file_system().open(folder / kRecordsName, OpenMode::kExisting);
  std::array<std::byte, sizeof(Header)> bytes{};
  if (!file.ok() || !*file || !(*file)->read(bytes, 0)) return false;
  const std::optional<Header> header = decode_header(bytes);
  return header && header->set_id == known.set && header->drive_id == known.drive;
}

// Returns the drive's new path if its folder or an ancestor was renamed, or else "". It searches
// the ancestors of the old path for the recorded inodes.
std::string find_moved(const KnownFolder& known) {
  std::vector<fs::path> below{""};  // For each inode, the relative path from it to the drive.
  for (fs::path path = known.path; path.has_relative_path(); path = path.parent_path())
    below.push_back(path.filename() / below.back());
  for (fs::path above = known.path; above.has_relative_path();) {
    above = above.parent_path();
    const std::unique_ptr<DIR, int (*)(DIR*)> listing(::opendir(above.c_str()), ::closedir);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this listing.
    while (const dirent* const entry = listing ? ::readdir(listing.get()) : nullptr) {
      const auto level = static_cast<std::size_t>(std::ranges::find(known.inodes, entry->d_ino) -
                                                  known.inodes.begin());
      if (level >= std::min(known.inodes.size(), below.size())) continue;
      const fs::path candidate = (above / entry->d_name / below[level]).parent_path();
      if (holds_drive(candidate, known)) return candidate;
    }
  }
  return {};
}

// Returns the reason to believe that the drive still exists, or "" if it was deleted.
std::string why_not_deleted(const KnownFolder& known) {
  if (mount_of(known.path) != known.mount)
    return fmt::format("its file system is not mounted at '{}'", printable(known.mount.point));
  const std::string moved = find_moved(known);
  return moved.empty() ? moved : fmt::format("it was moved to '{}'", printable(moved));
}

void prune_entries(const fs::path& folder) {
  std::error_code failure;
  std::vector<fs::path> entries;
  for (fs::directory_iterator next(folder, failure); !failure && next != fs::directory_iterator();
       next.increment(failure)) {
    entries.push_back(next->path());
  }
  if (entries.size() <= kPruneAboveEntries) return;
  for (const fs::path& entry : entries) {
    const std::optional<KnownFolder> known = read_entry(entry);
    if (known && !fs::exists(known->path, failure) && why_not_deleted(*known).empty())
      fs::remove(entry, failure);
  }
}

}  // namespace

Status check_known_folders(std::span<const Folder> folders, std::uint64_t set) {
  for (const Folder& folder : folders) {
    const Result<fs::path> entry = entry_path(folder.path);
    const std::optional<KnownFolder> known = entry.ok() ? read_entry(*entry) : std::nullopt;
    if (!known || known->is_released || known->set == set) continue;
    if (!folder.is_blank() && std::ranges::count(known->previous_sets, set) > 0) {
      return fail(Code::kUnavailable,
                  "a node has run in '{}' without the drive that is there now, which may hold "
                  "values that were removed since; to serve them all the same, run "
                  "`tiffin disk accept {}`. Nothing was changed",
                  printable(folder.path), as_arguments(folders));
    }
    const std::string reason = why_not_deleted(*known);
    if (reason.empty()) continue;
    return fail(Code::kUnavailable,
                "the drive that was in '{}' is missing: {}; put it back, or go on without it after "
                "`tiffin disk accept {}`. Nothing was changed",
                printable(folder.path), reason, as_arguments(folders));
  }
  return {};
}

Status record_folder(const std::string& path, const Header& header) {
  TIFFIN_LET(entry, entry_path(path));
  KnownFolder known{path, header.set_id, header.drive_id, false, mount_of(path), {}, {}};
  for (fs::path level = path; level.has_relative_path(); level = level.parent_path()) {
    struct stat status{};
    ::lstat(level.c_str(), &status);
    known.inodes.push_back(status.st_ino);
  }
  const std::optional<KnownFolder> before = read_entry(entry);
  if (!before) {
    prune_entries(entry.parent_path());
    return write_entry(entry, known);
  }
  known.previous_sets = before->previous_sets;
  known.previous_sets.insert(known.previous_sets.begin(), before->set);
  std::erase(known.previous_sets, known.set);
  known.previous_sets.resize(std::min(known.previous_sets.size(), kMaxPreviousSets));
  return text_of_entry(known) == text_of_entry(*before) ? Status() : write_entry(entry, known);
}

Status release_folder(const std::string& path) {
  const Result<fs::path> entry = entry_path(path);
  std::optional<KnownFolder> known = entry.ok() ? read_entry(*entry) : std::nullopt;
  if (!known) return {};
  known->is_released = true;
  return write_entry(*entry, *known);
}

}  // namespace tiffin::disk

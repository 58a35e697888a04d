#include "storage/disk/folder.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "storage/disk/folder_lock.h"
#include "util/errors.h"
#include "util/paths.h"
#include "util/thread_pool.h"

namespace tiffin::disk {
namespace {

Status lock_and_scan(Folder& folder, FileSystem& files) {
  TIFFIN_LET(lock, files.has_host_folders() ? lock_folder(folder.path) : Fd());
  const auto open = [&](std::string_view name) {
    return files.open(fmt::format("{}/{}", folder.path, name), OpenMode::kExisting);
  };
  TIFFIN_LET(records, open(kRecordsName));
  TIFFIN_LET(payloads, open(kPayloadsName));
  TIFFIN_LET(scan, RecoveryScan::run(folder.path, records.get(), payloads.get()));
  folder.lock = std::move(lock);
  folder.scan = std::move(scan);
  return {};
}

}  // namespace

// The records file goes first, because its header takes precedence when both are valid.
Status DriveFiles::write_header() {
  const PageBuffer page(kPageBytes);
  std::ranges::fill(page.bytes(), std::byte{0});
  const std::string encoded = encode(header);
  std::ranges::copy(std::as_bytes(std::span(encoded)), page.bytes().begin());
  for (File* const file : {records.get(), payloads.get()}) {
    if (with_retries([&] { return file->write(page.bytes(), 0) && file->sync(); })) continue;
    return fail(Code::kUnavailable,
                "cannot write to '{}'; check the drive and its free space. Nothing was lost",
                printable(folder));
  }
  return {};
}

Result<std::vector<Folder>> Folder::inspect(std::span<const std::string> paths, FileSystem& files) {
  std::vector<Folder> folders;
  std::set<std::filesystem::path> seen;
  for (const std::string& given : paths) {
    TIFFIN_LET(path, absolute_folder(given));
    std::error_code absent;
    const std::filesystem::path resolved = std::filesystem::weakly_canonical(path, absent);
    if (!absent && !seen.insert(resolved).second)
      return invalid("the folder '{}' is given twice; give one for each drive", printable(given));
    folders.push_back({path, {}, {}});
  }
  std::vector<Status> results(folders.size());
  if (folders.empty()) return folders;
  in_parallel(folders.size(), [&](std::size_t number) {
    std::error_code absent;
    if (!files.has_host_folders() || std::filesystem::is_directory(folders[number].path, absent))
      results[number] = lock_and_scan(folders[number], files);
  });
  for (const Status& result : results) TIFFIN_TRY(result);
  return folders;
}

Result<DriveFiles> Folder::open_files(FileSystem& files, bool direct) {
  if (files.has_host_folders() && !lock.valid()) {
    TIFFIN_TRY(make_folder(path));
    TIFFIN_TRY(lock_and_scan(*this, files));
    if (!is_blank())
      return fail(Code::kUnavailable, "a drive has just appeared in '{}'; try again",
                  printable(path));
  }
  TIFFIN_LET(records, files.open(fmt::format("{}/{}", path, kRecordsName), OpenMode::kBuffered));
  TIFFIN_LET(payloads, files.open(fmt::format("{}/{}", path, kPayloadsName),
                                  direct ? OpenMode::kDirect : OpenMode::kBuffered));
  return DriveFiles{path, std::move(records), std::move(payloads),
                    scan.header.value_or(Header{.joining = is_blank()})};
}

std::optional<Header> peek_header(const std::string& folder, FileSystem& files) {
  const Result<std::string> path = absolute_folder(folder);
  if (!path.ok()) return std::nullopt;
  const auto records = files.open(fmt::format("{}/{}", *path, kRecordsName), OpenMode::kExisting);
  if (!records.ok()) return std::nullopt;
  if (*records == nullptr || (*records)->size() == 0) return Header{.has_no_pinned_blocks = 1};
  std::array<std::byte, sizeof(Header)> bytes{};
  return (*records)->read(bytes, 0) ? decode_header(bytes) : std::nullopt;
}

Result<std::string> absolute_folder(const std::string& given) {
  TIFFIN_LET(expanded, expand_home(given));
  std::error_code failure;
  const std::filesystem::path absolute = std::filesystem::absolute(expanded, failure);
  if (failure) {
    return invalid("cannot make the folder '{}': {}; choose one that you can write to",
                   printable(given), failure.message());
  }
  // Unlike lexically_normal(), this keeps `..`, which may follow a symbolic link.
  std::filesystem::path tidy;
  for (const std::filesystem::path& part : absolute) {
    if (!part.empty() && part != ".") tidy /= part;
  }
  return tidy.string();
}

}  // namespace tiffin::disk

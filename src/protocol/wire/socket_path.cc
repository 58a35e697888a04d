#include "protocol/wire/socket_path.h"

#include <sys/stat.h>
#include <unistd.h>

#include <deque>
#include <filesystem>

namespace tiffin::wire {
namespace {

// `entry` is null if the folder has no such name.
bool is_entry_protected(const std::filesystem::path& folder, const struct stat* entry) {
  struct stat status{};
  if (::stat(folder.c_str(), &status) != 0) return false;
  if ((status.st_mode & (S_IWGRP | S_IWOTH)) == 0) return true;
  return (status.st_mode & S_ISVTX) != 0 && entry != nullptr &&
         (entry->st_uid == 0 || entry->st_uid == ::geteuid());
}

}  // namespace

std::optional<std::string> find_shared_folder(const std::string& path) {
  constexpr int kMaxLinks = 40;  // As in Linux.
  std::error_code failure;
  const std::filesystem::path whole = std::filesystem::absolute(path, failure);
  if (failure) return ".";
  std::deque<std::filesystem::path> names(whole.begin(), whole.end());
  std::filesystem::path folder;  // Contains no symbolic links.
  for (int links = 0; !names.empty();) {
    const std::filesystem::path name = std::move(names.front());
    names.pop_front();
    if (name.empty() || name == ".") continue;
    if (name.is_absolute() || name == "..") {
      folder = name.is_absolute() ? name : folder.parent_path();
      continue;
    }
    struct stat entry{};
    const bool exists = ::lstat((folder / name).c_str(), &entry) == 0;
    if (!is_entry_protected(folder, exists ? &entry : nullptr)) return folder.string();
    if (!S_ISLNK(entry.st_mode)) {
      folder /= name;
      continue;
    }
    const std::filesystem::path target = std::filesystem::read_symlink(folder / name, failure);
    if (failure || ++links > kMaxLinks) return folder.string();
    names.insert(names.begin(), target.begin(), target.end());
  }
  return std::nullopt;
}

}  // namespace tiffin::wire

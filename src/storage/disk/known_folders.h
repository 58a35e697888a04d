// Which drive each folder held when this user last used it on this host. It is kept in the user's
// state folder, because an empty mount point looks just like a new folder.
//
// A folder that was deleted may be used afresh. It counts as deleted if the same file system is
// still mounted there, and the drive is not found under another name nearby. Should that be wrong,
// the drive is refused when it returns, because it has missed the removals since.
#pragma once

#include <span>
#include <string>

#include "storage/disk/folder.h"

namespace tiffin::disk {

// Fails, with the remedy, if a folder should hold a drive of another set than `set`.
Status check_known_folders(std::span<const Folder> folders, std::uint64_t set);

Status remember_folder(const std::string& path, const Header& header);
// From now on the folder may hold anything.
Status release_folder(const std::string& path);

}  // namespace tiffin::disk

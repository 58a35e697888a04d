// Records which drive each folder held when this user last used it on this host. The entries are in
// the user's state folder, because an empty mount point looks just like a new folder.
//
// A deleted folder may be used again. A folder counts as deleted if the same file system is still
// mounted there and the drive is not found under another name nearby. If that guess is wrong and
// the drive returns, it is refused, because it has missed the removals made in the meantime.
#pragma once

#include <span>
#include <string>

#include "storage/disk/folder.h"

namespace tiffin::disk {

// Fails if a folder last held a drive of another set, unless that drive was deleted or released.
Status check_known_folders(std::span<const Folder> folders, std::uint64_t set);

Status record_folder(const std::string& path, const Header& header);
// Marks the folder's entry as released, so that check_known_folders() accepts whatever it holds.
Status release_folder(const std::string& path);

}  // namespace tiffin::disk

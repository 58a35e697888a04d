// Ensures that only one process at a time uses a drive's folder.
#pragma once

#include <string>

#include "util/fd.h"

namespace tiffin::disk {

// The lock is on the folder itself, so deleting files in it cannot break the lock.
Result<Fd> lock_folder(const std::string& folder);

// Records this process's id, for the error message of another process that fails to get the lock.
void write_pid_file(const std::string& folder);

}  // namespace tiffin::disk

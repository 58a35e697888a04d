#pragma once

#include <string>

#include "util/fd.h"

namespace tiffin::disk {

// One process for each folder. The lock is on the folder itself, so deleting files cannot break it.
Result<Fd> lock_folder(const std::string& folder);

// Lets those who are refused name this process.
void sign_folder(const std::string& folder);

}  // namespace tiffin::disk

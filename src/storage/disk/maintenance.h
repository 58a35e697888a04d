// What an operator can do to drives that no node is using. A start never does any of this itself.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "tiffin/result.h"

namespace tiffin::disk {

// Takes the folders as they are for a node's whole set, and gives up any drive that is not among
// them. It deletes nothing. Returns how many drives they hold.
Result<std::size_t> accept_drives(std::span<const std::string> paths);

// Lets a cluster member's drives run alone, or join another cluster.
Status detach_drives(std::span<const std::string> paths);

// Erases the records that are damaged or cannot be read, and returns their number.
Result<std::uint64_t> repair_drive(const std::string& path);

// Deletes the drive's files.
Status reset_drive(const std::string& path);

}  // namespace tiffin::disk

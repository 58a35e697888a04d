// The drives of one node. Each header names all of them, so that a start can tell when one is
// missing, belongs to another node, or has missed a run.
#pragma once

#include <span>

#include "storage/disk/folder.h"

namespace tiffin::disk {

// The header of the latest start among the folders. Its `set` is 0 if they are all blank or of
// format 1. Fails if a folder belongs to another set, or has missed a start.
Result<Header> latest_header(std::span<const Folder> folders);

// Fails, with the remedy, unless the folders hold all of that set and nothing in them is in doubt.
Status check_set_is_whole(std::span<const Folder> folders, const Header& latest);

// Makes `drives` the whole set, and gives all of them the run and the cluster of `next`. Wherever
// it is interrupted, latest_header() accepts the drives and gives either `latest` or the new
// header.
Status stamp_set(std::span<DriveFiles* const> drives, Header latest, Header next);

// The folders' paths, as the arguments of a command in a message.
std::string as_arguments(std::span<const Folder> folders);

}  // namespace tiffin::disk

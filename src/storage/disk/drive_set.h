// Checks and updates a node's set of drives. Every header lists all drives of the set, so start-up
// can detect a drive that is missing, belongs to another node, or has missed a run of the node.
#pragma once

#include <span>

#include "storage/disk/folder.h"

namespace tiffin::disk {

// Returns the header of the most recent run among the folders. Its `set_id` is 0 if all are blank
// or of format 1. Fails if a folder belongs to another set or has missed a run.
Result<Header> latest_header(std::span<const Folder> folders);

// Fails if a drive that `latest` lists is missing, or if a folder is corrupt or has no header.
Status check_set_is_complete(std::span<const Folder> folders, const Header& latest);

// Writes headers that make `drives` the whole set, with the run and cluster of `next`. After a
// crash at any point, latest_header() accepts the drives and returns `latest` or the new header.
Status write_set_headers(std::span<DriveFiles* const> drives, Header latest, Header next);

// Joins the folders' paths with spaces, for a command that an error message suggests.
std::string as_arguments(std::span<const Folder> folders);

}  // namespace tiffin::disk

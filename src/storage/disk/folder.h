// Locks and scans a drive's folder, for start-up and maintenance commands, and opens its files.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "storage/disk/recovery_scan.h"
#include "util/fd.h"

namespace tiffin::disk {

// A drive's two files, open for writing.
struct DriveFiles {
  // Writes `header` to both files and syncs them.
  Status write_header();

  std::string folder;
  std::unique_ptr<File> records;
  std::unique_ptr<File> payloads;
  Header header;
};

struct Folder {
  // Locks the folders that exist, scans them in parallel, and creates none. Fails if a folder is
  // given twice.
  static Result<std::vector<Folder>> inspect(std::span<const std::string> paths, FileSystem& files);

  // Whether the folder is absent or has not yet been initialised as a drive.
  bool is_blank() const {
    return scan.records.empty() && (!scan.header || scan.header->joining != 0);
  }
  // Creates the folder and its files if they are missing.
  Result<DriveFiles> open_files(FileSystem& files, bool direct);

  std::string path;  // Absolute.
  Fd lock;           // Invalid while the folder does not exist.
  RecoveryScan scan;
};

// Reads only the header of the records file, without a lock. A blank drive counts as one that has
// never run and has no pinned blocks. Returns nothing if the header is unreadable.
std::optional<Header> peek_header(const std::string& folder, FileSystem& files);

// Returns the absolute path, with `~` expanded and no trailing slash.
Result<std::string> absolute_folder(const std::string& given);

}  // namespace tiffin::disk

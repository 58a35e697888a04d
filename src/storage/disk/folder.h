// A drive's folder as a start or a command finds it, before anything is written.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "storage/disk/survey.h"
#include "util/fd.h"

namespace tiffin::disk {

// A drive's two files, open for writing.
struct DriveFiles {
  // Writes `header` to both, and syncs them.
  Status store_header();

  std::string folder;
  std::unique_ptr<File> records;
  std::unique_ptr<File> payloads;
  Header header;
};

struct Folder {
  // Locks and surveys those that exist, and makes none. Fails if one is given twice.
  static Result<std::vector<Folder>> inspect(std::span<const std::string> paths, FileSystem& files);

  // It is absent, or holds no drive yet.
  bool is_blank() const {
    return survey.records.empty() && (!survey.header || survey.header->joining != 0);
  }
  // Makes the folder and its files if need be.
  Result<DriveFiles> open_files(FileSystem& files, bool direct);

  std::string path;  // Absolute.
  Fd lock;           // None while the folder is absent.
  Survey survey;
};

// With `~` expanded, and without a slash at the end.
Result<std::string> absolute_folder(const std::string& given);

}  // namespace tiffin::disk

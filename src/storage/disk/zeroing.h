// Overwrites parts of a payloads' file with zeros.
#pragma once

#include <span>

#include "storage/disk/file.h"
#include "storage/disk/format.h"

namespace tiffin::disk {

struct Zeroed {
  bool ok = true;
  bool used_holes = false;  // The file system has zeroed pages without a write.
  std::uint64_t written_bytes = 0;
};

// `ranges` are in order. Nothing else may write to their pages meanwhile. The rest of such a page
// is written back as it was, so a torn write cannot harm the values there.
Zeroed zero_ranges(File& file, std::span<const Piece> ranges);

}  // namespace tiffin::disk

// Overwrites ranges of a payload file with zeros, to erase removed values.
#pragma once

#include <span>

#include "storage/disk/file.h"
#include "storage/disk/format.h"

namespace tiffin::disk {

struct ZeroingResult {
  bool ok = true;
  bool used_holes = false;  // Some pages were zeroed by punching a hole rather than by a write.
  std::uint64_t written_bytes = 0;
};

// `ranges` must be sorted, and nothing else may write to their pages during the call. The rest of a
// partly zeroed page is written back unchanged, so a torn write cannot corrupt the values in it.
ZeroingResult zero_ranges(File& file, std::span<const Piece> ranges);

}  // namespace tiffin::disk

// Decides which of the drives' records are restored at start-up, and in which order. This needs
// nothing of the store, so it runs without the store's lock, on a thread for each drive.
#pragma once

#include <string_view>
#include <unordered_map>
#include <vector>

#include "storage/store/durability.h"

namespace tiffin::store {

struct DrivePlan {
  struct ObjectRecord {
    std::uint64_t version;
    std::size_t position;  // In `scan.records`.
  };

  // Whether the record or its payload lies beyond the end of a drive that has shrunk.
  bool is_out_of_bounds(const disk::Record& record) const;

  std::uint64_t records_end = 0;
  std::uint64_t payloads_end = 0;
  disk::RecoveryScan scan;                    // Only the records that are to be restored are left.
  std::vector<disk::DiskLocation> locations;  // One for each record.
  std::vector<ObjectRecord> objects;          // Oldest first.
  std::vector<std::size_t> namespaces;        // The positions of the namespaces' records.
  std::unordered_map<std::uint64_t, std::string_view> names;  // Of the namespaces, by epoch.
  bool has_compressed_values = false;
};

struct RestorePlan {
  std::vector<DrivePlan> drives;
  std::uint64_t last_version = 0;  // The highest that any record has used.
};

// Takes one scan per drive, and marks the space of the records that it keeps as allocated. The
// erasures of the others stay buffered in each drive's MetadataWriter.
Result<RestorePlan> plan_restore(const Drives& drives, std::vector<disk::RecoveryScan> scans);

// The error for a drive whose hard pins do not fit its size.
Error too_small_error(const disk::Drive& drive);

}  // namespace tiffin::store

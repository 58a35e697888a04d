// Rebuilds the store at start-up from the records on its drives.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "storage/store/restore_plan.h"
#include "storage/store/write_behind.h"

namespace tiffin::store {

// Lets an event loop use the store during the start-up. Both are empty if there is none yet.
struct LockSharing {
  void without_lock(const std::function<void()>& work) const { unlock ? unlock(work) : work(); }

  // Runs the function with the store's lock released.
  std::function<void(const std::function<void()>&)> unlock;
  // Gives the event loop a turn.
  std::function<void()> yield;
};

struct RestoreContext {
  Catalog& catalog;
  DiskIndex& disk_index;
  Evictor& evictor;
  WriteBehind& writes;
  const Drives& drives;
};

// A record that must be moved or erased, because it or its payload is beyond a drive that shrank.
struct Relocation {
  std::size_t drive;
  disk::Piece cells;
  std::vector<disk::Piece> pieces;
  std::uint64_t size;  // Of the payload.
  std::uint64_t version;
  disk::DiskLocation location;  // The part of the old location that is within the new size.
  Slot slot;                    // The object, which has a new location, or kNoSlot.
};

// Adds the plan's objects to the store in short slices, and then evicts what exceeds a quota. It
// writes nothing: changes to records stay buffered in each drive's MetadataWriter. Fails if a
// hard-pinned object does not fit in a smaller drive or index.
Result<std::vector<Relocation>> restore(const RestoreContext& context, const RestorePlan& plan,
                                        const LockSharing& lock);

// Call it once restore()'s changes are durable. It is safe against a crash at any point.
Status relocate_records(const RestoreContext& context, std::span<const Relocation> relocations,
                        const LockSharing& lock, const std::function<Status()>& sync);

}  // namespace tiffin::store

// Rebuilds the store from its drives' records.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "storage/store/write_behind.h"

namespace tiffin::store {

struct RestoreContext {
  Catalog& catalog;
  Ledger& ledger;
  Evictor& evictor;
  WriteBehind& writes;
  const Drives& drives;
};

// A record that lies partly beyond its drive's new size.
struct Stray {
  std::size_t drive;
  disk::Piece cells;
  std::vector<disk::Piece> pieces;
  std::uint64_t size;
  std::uint64_t version;
  disk::Place place;  // As far as it is within the size.
  Slot slot;          // Of its object, which has a new place; or kNoSlot.
};

// `surveys` has one for each drive. It writes nothing: the changes to records that it decides on
// collect in the drives' scribes. Fails rather than lose a hard-pinned object to a smaller size.
Result<std::vector<Stray>> restore(const RestoreContext& context,
                                   std::vector<disk::Survey> surveys);

// Call it once those changes are durable. A crash at any point leaves drives that the next start
// can restore.
Status move_strays(const RestoreContext& context, std::span<const Stray> strays,
                   const std::function<Status()>& sync);

}  // namespace tiffin::store

// Rebuilds the store from its drives' records.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "store/write_behind.h"

namespace tiffin::store {

struct RestoreContext {
  Catalog& catalog;
  Ledger& ledger;
  Evictor& evictor;
  WriteBehind& writes;
  const Drives& drives;
  std::function<Status()> sync;
  std::function<void(const std::string&)> log;
};

// `surveys` has one for each drive. Fails rather than lose a hard-pinned object to a smaller size.
// A crash at any point leaves drives that the next start can restore.
Status restore(const RestoreContext& context, std::vector<disk::Survey> surveys);

}  // namespace tiffin::store

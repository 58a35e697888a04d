// Rebuilds the store from its drives' records.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "store/write_behind.h"

namespace tiffin::store {

// How the drives tell a cluster who they are, and that nothing happened to them unseen.
struct Lineage {
  std::uint32_t identity = 0;  // 0 if they have never been in one.
  bool is_newcomer = false;    // The identity is from this start.
  std::uint64_t previous_run = 0;
  std::uint64_t run = 0;
};

struct RestoreContext {
  Catalog& catalog;
  Ledger& ledger;
  Evictor& evictor;
  WriteBehind& writes;
  const Drives& drives;
  std::function<Status()> sync;
  std::function<void(const std::string&)> log;
  bool pooled;
  Lineage& lineage;
};

// `surveys` has one for each drive. Fails rather than lose a hard-pinned object to a smaller size.
// A crash at any point leaves drives that the next start can restore.
Status restore(const RestoreContext& context, std::vector<disk::Survey> surveys);

}  // namespace tiffin::store

// Runs the placement for a cluster of any size, with no nodes.
#pragma once

#include <cstddef>

namespace tiffin::cluster {

struct Simulated {
  double busiest_to_mean = 0;  // By records.
  double moved_share = 0;      // Of the records, when one more node joins.
  double seconds_per_key = 0;  // From a key's bytes to its homes.
};

// `nodes` is 2 to kMaxMembers - 1.
Simulated simulate_placement(std::size_t nodes, std::size_t keys);

}  // namespace tiffin::cluster

// One seed's run: a random cluster, workload and faults, and then the checks.
#pragma once

#include "checker.h"

namespace tiffin::simulation {

struct Report {
  std::uint64_t fingerprint = 0;
  std::uint64_t simulated_seconds = 0;
  std::uint64_t operations = 0;
  std::uint64_t node_starts = 0;
  std::uint64_t splits = 0;  // See History::split_at.
  Coverage coverage;
};

// Adds a line to `violations` for each broken promise. Call it only once in a process, because the
// killed nodes leak their memory and descriptors.
Report run_scenario(std::uint64_t seed, bool is_verbose, std::vector<std::string>& violations);

}  // namespace tiffin::simulation

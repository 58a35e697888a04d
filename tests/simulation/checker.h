// Checks a history against the promises of docs/operations/consistency.md.
#pragma once

#include <optional>

#include "history.h"

namespace tiffin::simulation {

// What the cluster has of a key once it has converged.
struct FinalState {
  Key key;
  std::optional<ValueId> served;
  std::vector<std::size_t> hidden_sizes;  // Of the key's hidden hard pins, on all nodes.
};

// How often each check had something to judge, which shows that a run was not vacuous.
struct Coverage {
  std::uint64_t hits = 0;
  std::uint64_t hits_before_join = 0;
  std::uint64_t reads_after_deletion = 0;
  std::uint64_t reads_that_had_to_hit = 0;
  std::uint64_t pins_that_had_to_survive = 0;
  std::uint64_t hidden_pins = 0;
};

// Adds to `history.violations`. The faults have stopped, and all nodes are members, by `calm_at`.
Coverage check(History& history, std::span<const FinalState> final_states, Time calm_at);

}  // namespace tiffin::simulation

// How the drives tell a cluster who they are, and that nothing happened to them unseen.
#pragma once

#include <cstdint>
#include <string>

namespace tiffin::store {

struct Lineage {
  std::uint32_t identity = 0;  // 0 if they have never been in one.
  bool is_newcomer = false;    // The identity is from this start.
  std::uint64_t previous_run = 0;
  // A member's follows from its previous one, so a start that fails leaves the next the same.
  std::uint64_t run = 0;
  std::string cluster;       // Empty if they have been in none, or only in format 1.
  bool is_detached = false;  // An operator has released them from it.
  bool ran_alone = false;    // A lone node has served from them since they were last a member.
};

}  // namespace tiffin::store

#pragma once

#include <string>

#include "mooncake/config.h"
#include "tiffin/node.h"

namespace tiffin::mooncake {

// The roster's name for the pool, which `mooncake_master` knows too.
inline constexpr const char* kClusterName = "mooncake";

struct Settings {
  // The node that this client lends; with no memory, only its roster counts.
  NodeOptions node;
  // Or else a running node to use, and its token.
  std::string attach_to;
  std::string token;

  std::string space;
  std::uint64_t local_buffer_bytes = 0;
  SoftPinLimits soft_pins;
};

}  // namespace tiffin::mooncake

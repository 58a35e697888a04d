#pragma once

#include <string>

#include "apps/mooncake/config.h"
#include "tiffin/node.h"

namespace tiffin::mooncake {

inline constexpr std::chrono::seconds kRosterPatience{3};

struct Settings {
  // The node that this client lends; with no memory, only its roster and its token count.
  NodeOptions node;
  // Or else a running node to use.
  std::string attach_to;

  std::string space;
  std::uint64_t local_buffer_bytes = 0;
  SoftPinLimits soft_pins;
};

}  // namespace tiffin::mooncake

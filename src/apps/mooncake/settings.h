// Defines the settings with which a Mooncake client opens its Store.
#pragma once

#include <string>

#include "apps/mooncake/config.h"
#include "tiffin/node.h"

namespace tiffin::mooncake {

inline constexpr std::chrono::seconds kMembershipTimeout{3};

struct Settings {
  // The embedded node. With no memory, none is started, and only the network options are used.
  NodeOptions node;
  // If not empty, the address of a running node to use instead.
  std::string attach_to;

  std::string namespace_name;
  std::uint64_t local_buffer_bytes = 0;
  SoftPinLimits soft_pins;
};

}  // namespace tiffin::mooncake

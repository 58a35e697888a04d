// The kernel's number for a NUMA node. Linux has at most 1,024 of them.
#pragma once

#include <cstdint>

namespace tiffin {

using NumaNodeId = std::uint16_t;

// Stands for no preference, or for a node that is not known.
inline constexpr NumaNodeId kAnyNumaNode = 0xffff;

}  // namespace tiffin

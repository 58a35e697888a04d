// Reads a node's health from its statistics. docs/operations/cluster.md lists the values.
#pragma once

#include "util/stats.h"

namespace tiffin::metrics {

inline std::string health_of(const Stats& stats) {
  return stats.contains("cluster_health") ? get_stat<std::string>(stats, "cluster_health")
                                          : "alone";
}

// Whether the node serves every kind of call.
inline bool is_healthy(const Stats& stats) {
  const std::string health = health_of(stats);
  return health == "alone" || health == "ok" || health == "settling";
}

}  // namespace tiffin::metrics

// Renders a node's Prometheus metrics. docs/reference/metrics.md lists them.
#pragma once

#include <span>
#include <string>

#include "server/metrics/traffic.h"
#include "storage/store/placement.h"
#include "storage/store/readers.h"
#include "tiffin/monitor.h"

namespace tiffin::metrics {

std::string render_metrics(Stats stats, const store::Readers& readers, const TierTraffic& traffic,
                           std::span<const NamespaceInfo> namespaces,
                           std::span<const store::SegmentUsage> segments);

}  // namespace tiffin::metrics

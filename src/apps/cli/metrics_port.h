// The read-only HTTP port of `tiffin serve --metrics`, for Prometheus and for health probes.
#pragma once

#include "apps/http/server.h"
#include "tiffin/node.h"

namespace tiffin::cli {

// Returns null for an empty address.
Result<std::unique_ptr<http::Server>> bind_metrics_port(const std::string& address);
Status serve_metrics(http::Server& server, const Node& node);

}  // namespace tiffin::cli

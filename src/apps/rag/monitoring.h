// The routes for those who watch a node. docs/monitoring.md describes them.
#pragma once

#include "apps/http/route.h"
#include "tiffin/client.h"

namespace tiffin::service {

std::vector<http::Route> monitoring_routes(const Client& store);

// A block's key is in hexadecimal. Names and other keys are as printable() gives them.
http::Json json_of(const Event& event);
http::Json json_of(const Stats& stats);
http::Json json_of(const NodeInfo& node);

}  // namespace tiffin::service

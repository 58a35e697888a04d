// The /metrics, /status and /events routes. docs/operations/monitoring.md describes them.
#pragma once

#include "apps/http/route.h"
#include "tiffin/client.h"

namespace tiffin::rag {

http::Route metrics_route(const Client& store);
std::vector<http::Route> monitoring_routes(const Client& store);

// Block keys are written in hexadecimal. Other keys and names are escaped by printable().
http::Json json_of(const Event& event);
http::Json json_of(const Stats& stats);
http::Json json_of(const NodeInfo& node);

}  // namespace tiffin::rag

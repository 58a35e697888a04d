#include "apps/cli/metrics_port.h"

#include "apps/rag/monitoring.h"
#include "server/metrics/health.h"
#include "tiffin/client.h"

namespace tiffin::cli {
namespace {

http::Response text_response(http::StatusCode status, std::string_view text) {
  return {status, "text/plain; charset=utf-8", fmt::format("{}\n", text)};
}

// The event loop answers the request for statistics, so a stalled loop fails both probes.
http::Outcome<http::Response> get_health(const Client& store, const http::Request& request) {
  TIFFIN_TRY(store.stats({.stop = request.caller.stopping}));
  return text_response(http::kOk, "ok");
}

http::Outcome<http::Response> get_ready(const Client& store, const http::Request& request) {
  TIFFIN_LET(stats, store.stats({.stop = request.caller.stopping}));
  if (!metrics::is_healthy(stats))
    return text_response(http::kServiceUnavailable, metrics::health_of(stats));
  if (get_stat<std::uint64_t>(stats, "memory_prefaulted_bytes") <
      get_stat<std::uint64_t>(stats, "memory_capacity_bytes"))
    return text_response(http::kServiceUnavailable, "allocating memory");
  return text_response(http::kOk, "ok");
}

}  // namespace

Result<std::unique_ptr<http::Server>> bind_metrics_port(const std::string& address) {
  if (address.empty()) return nullptr;
  return http::Server::bind({.listen = address, .allows_plaintext = true});
}

Status serve_metrics(http::Server& server, const Node& node) {
  TIFFIN_LET(store, Client::connect(node.address()));
  return server.start({rag::metrics_route(store),
                       {"GET", "/health", std::bind_front(get_health, store)},
                       {"GET", "/ready", std::bind_front(get_ready, store)}});
}

}  // namespace tiffin::cli

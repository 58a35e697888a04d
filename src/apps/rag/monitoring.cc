#include "apps/rag/monitoring.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "util/key.h"

namespace tiffin::rag {
namespace {

struct Subscription {
  EventCursor cursor;
  EventOptions options;
};

http::Outcome<Subscription> read_subscription(const http::Request& request) {
  Subscription subscription;
  for (const auto& [name, text] : request.query) {
    bool is_valid = false;
    if (name == "cursor") {
      const Result<EventCursor> cursor = EventCursor::parse(text);
      if (!cursor.ok()) return http::Problem{http::kBadRequest, cursor.error().message};
      subscription.cursor = *cursor;
      is_valid = true;
    } else if (name == "resync") {
      subscription.options.resync = text == "true";
      is_valid = text == "true" || text == "false";
    } else if (name == "wait") {
      unsigned seconds = 0;
      const char* const end = text.data() + text.size();
      const auto parsed = std::from_chars(text.data(), end, seconds);
      subscription.options.wait = std::chrono::seconds(seconds);
      is_valid = parsed.ec == std::errc() && parsed.ptr == end &&
                 subscription.options.wait <= kMaxEventWait;
    }
    if (is_valid) continue;
    return problem(http::kBadRequest,
                   "'{}={}' is not valid; give a cursor, resync=true, or a wait of 0 to {} seconds",
                   printable(name), printable(text), kMaxEventWait.count());
  }
  return subscription;
}

http::Outcome<http::Response> get_metrics(const Client& store, const http::Request& request) {
  TIFFIN_LET(text, store.metrics({.stop = request.caller.stopping}));
  return http::Response{http::kOk, "text/plain; version=0.0.4; charset=utf-8", std::move(text)};
}

http::Outcome<http::Response> get_status(const Client& store, const http::Request& request) {
  const CallOptions call{.stop = request.caller.stopping};
  TIFFIN_LET(stats, store.stats(call));
  TIFFIN_LET(namespaces, store.namespaces(call));
  http::Json status{{"namespaces", http::Json::array()}, {"nodes", http::Json::array()}};
  status["stats"] = json_of(stats);
  for (const NamespaceInfo& ns : namespaces) {
    status["namespaces"].push_back({{"name", printable(ns.name)},
                                    {"objects", ns.objects},
                                    {"memory_bytes", ns.memory_bytes},
                                    {"disk_bytes", ns.disk_bytes},
                                    {"quota_bytes", ns.quota_bytes}});
  }
  // Return this node's own statistics even if the cluster cannot be listed.
  const Result<std::vector<NodeInfo>> nodes = store.nodes(call);
  if (!nodes.ok()) status["nodes_error"] = nodes.error().message;
  for (const NodeInfo& node : nodes.ok() ? *nodes : std::vector<NodeInfo>())
    status["nodes"].push_back(json_of(node));
  return http::json_response(status);
}

// Waits one second at a time, so that the thread is freed soon after the client disconnects.
http::Outcome<http::Response> get_events(const Client& store, const http::Request& request) {
  TIFFIN_LET(subscription, read_subscription(request));
  EventBatch batch{{}, subscription.cursor};
  for (std::chrono::milliseconds left = subscription.options.wait;;) {
    const auto wait = std::min<std::chrono::milliseconds>(left, std::chrono::seconds(1));
    TIFFIN_LET(read, store.events(batch.next, {subscription.options.resync, wait},
                                  {.stop = request.caller.stopping}));
    batch = std::move(read);
    left -= wait;
    if (!batch.events.empty() || batch.next.listing != 0 || left.count() == 0) break;
    TIFFIN_TRY(request.caller.check());
  }
  http::Json events = http::Json::array();
  for (const Event& event : batch.events) events.push_back(json_of(event));
  return http::json_response({{"events", std::move(events)}, {"cursor", batch.next.text()}});
}

}  // namespace

http::Route metrics_route(const Client& store) {
  return {"GET", "/metrics", std::bind_front(get_metrics, store)};
}

std::vector<http::Route> monitoring_routes(const Client& store) {
  return {metrics_route(store),
          {"GET", "/status", std::bind_front(get_status, store)},
          {"GET", "/events", std::bind_front(get_events, store)}};
}

http::Json json_of(const Event& event) {
  http::Json described{{"type", name_of(event.type)}, {"sequence", event.sequence}};
  if (event.type == EventType::kSynced) return described;
  described["reason"] = event.reason;
  if (event.type == EventType::kGap) {
    described["missed"] = event.missed;
    return described;
  }
  described["namespace"] = printable(event.space);
  if (event.type == EventType::kCleared) return described;
  described["tier"] = event.tier;
  described["is_block"] = event.kind == KeyKind::kBlock;
  described["key"] = display_key(event.kind, event.key);
  described["size"] = event.size;
  if (!event.parent.empty()) described["parent"] = display_key(event.kind, event.parent);
  return described;
}

http::Json json_of(const Stats& stats) {
  http::Json all;
  for (const auto& [name, value] : stats)
    std::visit([&entry = all[name]](const auto& stat_value) { entry = stat_value; }, value);
  return all;
}

http::Json json_of(const NodeInfo& node) {
  return {{"address", node.address},
          {"host", node.host},
          {"release", node.release},
          {"health", node.health},
          {"objects", node.objects},
          {"memory_used_bytes", node.memory_used_bytes},
          {"memory_capacity_bytes", node.memory_capacity_bytes},
          {"disk_used_bytes", node.disk_used_bytes},
          {"disk_capacity_bytes", node.disk_capacity_bytes},
          {"hidden_objects", node.hidden_objects}};
}

}  // namespace tiffin::rag

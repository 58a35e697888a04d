// Implements `tiffin metrics` and `tiffin events`.
#include <cstdio>
#include <memory>
#include <nlohmann/json.hpp>
#include <thread>

#include "apps/cli/commands.h"
#include "apps/cli/node_flags.h"
#include "apps/rag/monitoring.h"

namespace tiffin::cli {
namespace {

struct MonitorFlags {
  NodeFlags node;
  std::string cursor;
  bool resync = false;
  bool once = false;
};

Status print_metrics(const MonitorFlags& flags) {
  TIFFIN_LET(client, flags.node.connect());
  TIFFIN_LET(text, client.metrics());
  fmt::print("{}", text);
  return {};
}

// Retries until the node responds. A restart of the node then appears as a gap event.
Result<EventBatch> read_events_with_retry(const Client& client, const EventCursor& cursor,
                                          const EventOptions& options) {
  for (bool has_reported = false;; std::this_thread::sleep_for(std::chrono::milliseconds(500))) {
    Result<EventBatch> batch = client.events(cursor, options);
    if (batch.ok() || batch.error().code == Code::kInvalidArgument) return batch;
    if (!std::exchange(has_reported, true))
      fmt::print(stderr, "tiffin: {}; trying again\n", batch.error().message);
  }
}

Status print_events(const MonitorFlags& flags) {
  TIFFIN_LET(cursor, EventCursor::parse(flags.cursor));
  TIFFIN_LET(client, flags.node.connect());
  for (EventOptions options{.resync = flags.resync};;) {
    TIFFIN_LET(batch, flags.once ? client.events(cursor, options)
                                 : read_events_with_retry(client, cursor, options));
    for (const Event& event : batch.events)
      fmt::print("{}\n", http::dump_json(rag::json_of(event)));
    if (batch.next.text() != cursor.text())
      fmt::print("{}\n", http::dump_json({{"type", "cursor"}, {"cursor", batch.next.text()}}));
    if (std::fflush(stdout) != 0) return errno_error("write the events");
    cursor = batch.next;
    if (!flags.once) options.wait = std::chrono::seconds(10);
    if (flags.once && batch.events.empty() && cursor.listing == 0) return {};
  }
}

}  // namespace

void add_monitor_commands(CLI::App& app, Status& status) {
  auto flags = std::make_shared<MonitorFlags>();
  CLI::App& metrics = *app.add_subcommand("metrics", "Print a node's counters for Prometheus");
  flags->node.add_to(metrics);
  metrics.callback([flags, &status] { status = print_metrics(*flags); });

  CLI::App& events = *app.add_subcommand(
      "events", "Print a JSON line for each object that enters or leaves a tier");
  flags->node.add_to(events);
  events.add_option("--cursor", flags->cursor, "Resume from this cursor (default: start now)");
  events.add_flag("--resync", flags->resync,
                  "List all stored objects at the start and after each gap");
  events.add_flag("--once", flags->once, "Exit when there are no more events");
  events.callback([flags, &status] { status = print_events(*flags); });
}

}  // namespace tiffin::cli

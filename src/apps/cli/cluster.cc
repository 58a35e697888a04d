// Implements `tiffin cluster` and `tiffin drain`.
#include <memory>
#include <nlohmann/json.hpp>
#include <thread>

#include "apps/cli/commands.h"
#include "apps/cli/hidden.h"
#include "apps/cli/node_flags.h"
#include "apps/cli/progress_bar.h"
#include "apps/cli/tables.h"
#include "apps/rag/monitoring.h"
#include "util/clock.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

struct ClusterFlags {
  NodeFlags node;
  bool json = false;
  bool offline = false;
  bool cancel = false;
  unsigned stall_timeout_seconds = 30;
};

Status show_cluster(const ClusterFlags& flags) {
  TIFFIN_LET(client, flags.node.connect());
  TIFFIN_LET(nodes, flags.json && !flags.offline ? client.nodes() : client.nodes_with_offline());
  if (!flags.json) return fmt::print("{}", format_table(nodes)), Status();
  nlohmann::json all;
  for (const NodeInfo& node : nodes) all.push_back(rag::json_of(node));
  fmt::print("{}\n", all.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  return {};
}

Status drain(const ClusterFlags& flags) {
  TIFFIN_LET(client, flags.node.connect());
  if (flags.cancel) {
    TIFFIN_TRY(client.drain(false));
    fmt::print("the node takes data again\n");
    return {};
  }
  ProgressBar bar;
  for (Time last_unblocked_at = Clock::now();;
       std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    TIFFIN_LET(progress, client.drain());
    const std::uint64_t total = progress.objects_moved + progress.objects_left;
    if (total > 0) bar.show(progress.objects_moved, total, fmt::format("{} objects", total));
    if (progress.objects_left == 0) {
      // The moved objects may be only in the other nodes' memory so far.
      TIFFIN_TRY(client.flush());
      fmt::print("drained: {} objects ({}) are on other nodes, and this one can stop\n",
                 progress.objects_moved, format_size(progress.bytes_moved));
      return {};
    }
    if (progress.obstacle.empty()) last_unblocked_at = Clock::now();
    if (progress.obstacle.empty() ||
        Clock::now() - last_unblocked_at < std::chrono::seconds(flags.stall_timeout_seconds))
      continue;
    bar.clear();
    return fail(
        Code::kUnavailable,
        "{} objects are still here: {}. The node keeps trying until `tiffin drain --cancel`",
        progress.objects_left, progress.obstacle);
  }
}

}  // namespace

void add_cluster_commands(CLI::App& app, Status& status) {
  auto flags = std::make_shared<ClusterFlags>();
  CLI::App& show =
      *app.add_subcommand("cluster", "List the cluster's nodes, with their health and usage");
  flags->node.add_to(show);
  show.add_flag("--json", flags->json, "Print JSON");
  show.add_flag("--offline", flags->offline,
                "List offline nodes in the JSON too, as the table does");
  show.callback([flags, &status] { status = show_cluster(*flags); });

  CLI::App& command = *app.add_subcommand("drain", "Move a node's data to the other nodes");
  flags->node.add_to(command);
  command.add_flag("--cancel", flags->cancel, "Stop draining, and let the node accept data again");
  command
      .add_option("--patience", flags->stall_timeout_seconds,
                  "Give up when nothing can move for this many seconds")
      ->capture_default_str();
  command.callback([flags, &status] { status = drain(*flags); });
  add_hidden_commands(app, status);
}

}  // namespace tiffin::cli

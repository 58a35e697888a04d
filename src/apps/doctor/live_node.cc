// Examines a running node through its statistics.
#include <fmt/ranges.h>

#include "apps/doctor/checks.h"
#include "server/metrics/health.h"
#include "util/sizes.h"

namespace tiffin::doctor {
namespace {

class Examination {
 public:
  explicit Examination(Stats stats) : stats_(std::move(stats)) {}

  Findings run(const Client& client, const std::string& address) && {
    add("node", Level::kOk,
        fmt::format("Tiffin {} (pid {}) has served '{}' for {} s", text("version"), number("pid"),
                    printable(address), number("uptime_seconds")));
    check_memory();
    check_disk();
    check_cluster(client);
    check_object_store();
    check_use();
    return std::move(findings_);
  }

 private:
  std::uint64_t number(std::string_view name) const {
    return get_stat<std::uint64_t>(stats_, name);
  }
  std::string size(std::string_view name) const { return format_size(number(name)); }
  std::string text(std::string_view name) const {
    return printable(get_stat<std::string>(stats_, name));
  }
  void add(const char* check, Level level, std::string finding, std::string remedy = {}) {
    findings_.push_back({check, level, std::move(finding), std::move(remedy)});
  }
  // Warns unless the counter is 0. `what` follows its value.
  void warn_of(const char* check, std::string_view counter, const char* what, const char* remedy) {
    if (number(counter) == 0) return;
    add(check, Level::kWarning,
        fmt::format("{} {}",
                    counter.ends_with("_bytes") ? size(counter) : std::to_string(number(counter)),
                    what),
        remedy);
  }

  void check_memory() {
    add("memory", Level::kOk,
        fmt::format("{} of {} are in use", size("memory_used_bytes"),
                    size("memory_capacity_bytes")));
    if (2 * number("memory_huge_page_bytes") < number("memory_prefaulted_bytes") &&
        number("memory_prefaulted_bytes") >= 2 * kHugePageBytes) {
      add("huge pages", Level::kWarning,
          fmt::format("only {} of the node's memory are on huge pages",
                      size("memory_huge_page_bytes")),
          "stop the node, and run `tiffin doctor` with its flags to find the cause");
    }
    warn_of("numa", "numa_misplaced_bytes", "are not on their NUMA node",
            "free memory on each NUMA node, or lower --memory");
  }

  void check_disk() {
    if (number("disk_capacity_bytes") == 0) {
      add("disk", Level::kNote, "the node has none, so a restart empties it",
          "give it --disk and --disk-size to keep the cache");
      if (number("cluster_nodes") <= 1) {
        warn_of("disk", "hard_pinned_objects", "hard pins would be lost if the node stopped",
                "give it --disk");
      }
      return;
    }
    if (text("disk_io").find("failed") != std::string::npos) {
      add("disk", Level::kFailure, "a drive has failed: " + text("disk_io"),
          "see the node's log, and replace the drive");
    } else {
      add("disk", Level::kOk,
          fmt::format("{} of {} are in use, with {}", size("disk_used_bytes"),
                      size("disk_capacity_bytes"), text("disk_io")));
    }
    warn_of("disk", "disk_errors", "reads or writes have failed, or found corrupt values",
            "see the node's log, and check the drives");
    if (number("disk_slow") != 0) {
      add("disk", Level::kWarning, "the drives write more slowly than --disk-min-speed",
          "check their load and health");
    }
  }

  void check_cluster(const Client& client) {
    const std::string health = printable(metrics::health_of(stats_));
    if (health == "alone") return add("cluster", Level::kOk, "the node runs standalone");
    if (metrics::is_healthy(stats_)) {
      add("cluster", Level::kOk,
          fmt::format("this node is {}, among {} members", health, number("cluster_nodes")));
    } else if (health == "draining") {
      add("cluster", Level::kNote, "this node is draining", "`tiffin drain --cancel` ends that");
    } else {
      add("cluster", Level::kFailure, "this node's health is " + health,
          "check etcd and the network, and see the node's log");
    }
    const Result<std::vector<NodeInfo>> nodes = client.nodes_with_offline();
    if (!nodes.ok()) findings_.push_back(make_finding("cluster", Level::kWarning, nodes.error()));
    std::vector<std::string> absent;
    for (const NodeInfo& node : nodes.ok() ? *nodes : std::vector<NodeInfo>()) {
      if (node.health == "offline" || node.health == "unreachable")
        absent.push_back(fmt::format("{} is {}", printable(node.address), node.health));
    }
    if (!absent.empty()) {
      add("cluster", Level::kWarning, fmt::format("{}", fmt::join(absent, ", ")),
          "check those hosts; this node's log says how each was lost");
    }
    warn_of("cluster", "hidden_objects", "hard pins are hidden", "see `tiffin hidden list`");
    warn_of("network", "ucx_fallbacks", "connections have used TCP instead of UCX",
            "the node's log has the reason");
  }

  void check_object_store() {
    if (!stats_.contains("object_store_available")) return;
    if (number("object_store_available") == 0)
      return add("bucket", Level::kWarning, "lookups skip it, as it fails", "see the node's log");
    add("bucket", Level::kOk,
        fmt::format("{} of {} are in use", size("object_store_used_bytes"),
                    size("object_store_capacity_bytes")));
  }

  void check_use() {
    if (number("hits") > 0) {
      add("use", Level::kOk,
          fmt::format("{} objects are stored; {} reads have hit, and {} have missed",
                      number("objects"), number("hits"), number("misses")));
    } else if (number("puts") > 0 || number("objects") > 0) {
      add("use", Level::kNote, "values are stored, but none has been read yet",
          "an engine's own cache serves repeats first, so test with a new or restarted engine");
    } else {
      add("use", Level::kNote, "nothing has been stored yet",
          "an engine's log names the node that it uses; search it for 'Tiffin:'");
    }
    warn_of("use", "failed_calls", "calls of clients have failed",
            "`tiffin metrics` counts them by operation and cause, in tiffin_calls_total");
    warn_of("quotas", "quota_refusals",
            "puts have found a quota full of values that cannot be evicted",
            "remove hard pins, or raise the quota");
  }

  Stats stats_;
  Findings findings_;
};

}  // namespace

Findings examine_node(const Result<Client>& client, const std::string& address) {
  const Result<Stats> stats = client.ok() ? client->stats() : client.error();
  if (!stats.ok()) return {make_finding("node", Level::kFailure, stats.error(), "see its log")};
  return Examination(*stats).run(*client, address);
}

}  // namespace tiffin::doctor

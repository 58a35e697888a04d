// Implements `tiffin top`, a live view of a node's counters in the terminal.
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <memory>
#include <thread>

#include "apps/cli/commands.h"
#include "apps/cli/node_flags.h"
#include "apps/cli/tables.h"
#include "util/clock.h"
#include "util/sizes.h"
#include "util/stats.h"

namespace tiffin::cli {
namespace {

struct TopFlags {
  NodeFlags node;
  double interval_seconds = 1;
  bool once = false;
};

struct StatsSample {
  std::uint64_t operator[](std::string_view name) const {
    return get_stat<std::uint64_t>(stats, name);
  }

  Stats stats;
  Time when;
};

Result<StatsSample> take_sample(const Client& client) {
  TIFFIN_LET(stats, client.stats());
  return StatsSample{std::move(stats), Clock::now()};
}

// Computes how the counters changed between two samples, and since the node started.
class StatsDelta {
 public:
  StatsDelta(const StatsSample& earlier, const StatsSample& now)
      : earlier_(earlier),
        now_(now),
        has_restarted_(earlier["pid"] != now["pid"] ||
                       earlier["uptime_seconds"] > now["uptime_seconds"]) {}

  double total(const std::string& name) const { return static_cast<double>(now_[name]); }
  double increase(const std::string& name) const {
    const std::uint64_t before = has_restarted_ ? 0 : std::min(earlier_[name], now_[name]);
    return static_cast<double>(now_[name] - before);
  }

  TableRow ratio(const char* label, const std::string& hits, const std::string& misses) const {
    return {label, format_percent(increase(hits), increase(hits) + increase(misses)),
            format_percent(total(hits), total(hits) + total(misses))};
  }
  TableRow rate(const char* label, const std::string& name) const {
    const double rate =
        increase(name) / std::chrono::duration<double>(now_.when - earlier_.when).count();
    if (!name.ends_with("_bytes"))
      return {label, fmt::format("{:.0f}/s", rate), std::to_string(now_[name])};
    const double bounded = std::min(rate, 1e18);
    return {label, format_size(static_cast<std::uint64_t>(bounded)) + "/s",
            format_size(now_[name])};
  }

 private:
  const StatsSample& earlier_;
  const StatsSample& now_;
  bool has_restarted_;
};

std::string activity_table(const StatsDelta& delta) {
  const std::vector<std::pair<TableRow, TableRow>> halves{
      {{"", "now", "since start"}, {"", "now", "since start"}},
      {delta.ratio("hit ratio, keys", "hits", "misses"), delta.rate("calls", "calls")},
      {delta.ratio("hit ratio, tokens", "hit_tokens", "missed_tokens"),
       delta.rate("failed", "failed_calls")},
      {delta.rate("read", "hit_bytes"), delta.rate("evictions", "evictions")},
      {delta.rate("written", "put_bytes"), delta.rate("disk errors", "disk_errors")},
      {delta.rate("sent", "sent_bytes"), delta.rate("peer errors", "peer_errors")}};
  std::vector<TableRow> rows;
  for (const auto& [left, right] : halves) {
    rows.push_back(left);
    rows.back().insert(rows.back().end(), right.begin(), right.end());
  }
  return format_table(rows);
}

std::string tier_table(const StatsSample& now, const StatsDelta& delta) {
  constexpr std::uint64_t kBarWidth = 20;
  std::vector<TableRow> rows{{"tier", "", "used", "hits now", "since start"}};
  for (const std::string tier : {"memory", "disk", "remote", "object_store"}) {
    const std::uint64_t capacity = now[tier + "_capacity_bytes"];
    const std::uint64_t used = std::min(now[tier + "_used_bytes"], capacity);
    if (capacity == 0 && (tier != "remote" || now["cluster_nodes"] == 0)) continue;
    TableRow row{tier, "", ""};
    if (capacity != 0) {
      row[1] = fmt::format("[{:<{}}]", std::string(used * kBarWidth / capacity, '#'), kBarWidth);
      row[2] = fmt::format("{} of {}", format_size(used), format_size(capacity));
    }
    const std::string hits = tier + "_hits";
    row.push_back(
        format_percent(delta.increase(hits), delta.increase("hits") + delta.increase("misses")));
    row.push_back(format_percent(delta.total(hits), delta.total("hits") + delta.total("misses")));
    rows.push_back(std::move(row));
  }
  return format_table(rows);
}

std::string namespace_table(std::span<const NamespaceInfo> namespaces) {
  std::vector<TableRow> rows{{"objects", "memory", "disk", "quota", "namespace"}};
  for (const NamespaceInfo& ns : namespaces) {
    rows.push_back({std::to_string(ns.objects), format_size(ns.memory_bytes),
                    format_size(ns.disk_bytes),
                    ns.quota_bytes != 0 ? format_size(ns.quota_bytes) : "-",
                    ns.name.empty() ? "(default)" : printable(ns.name)});
  }
  return format_table(rows);
}

// Keeps the header and at most `max_rows` more lines. If rows are cut, the last line says how many.
std::string truncate_table(const std::string& table, std::size_t max_rows) {
  const auto rows = static_cast<std::size_t>(std::ranges::count(table, '\n')) - 1;
  if (rows <= max_rows) return table;
  std::size_t end = 0;
  for (std::size_t line = 0; line < max_rows; ++line) end = table.find('\n', end) + 1;
  return fmt::format("{}and {} more\n", table.substr(0, end), rows - max_rows + 1);
}

// Takes a new sample, which replaces `last`.
Result<std::string> next_frame(const Client& client, const TopFlags& flags, StatsSample& last,
                               std::size_t height) {
  TIFFIN_LET(now, take_sample(client));
  TIFFIN_LET(namespaces, client.namespaces());
  const Result<std::vector<NodeInfo>> nodes = client.nodes_with_offline();
  const StatsDelta delta(last, now);
  std::string frame = fmt::format(
      "{}, up {}\nobjects {}, pinned {}, leased {}, clients {}, waiting {}\n\n{}\n{}\n",
      printable(flags.node.address.value_or("")), format_duration(now["uptime_seconds"]),
      now["objects"], now["hard_pinned_objects"] + now["soft_pinned_objects"], now["leased_keys"],
      now["clients"], now["waiting_calls"], activity_table(delta), tier_table(now, delta));
  if (now["missed_tokens"] != 0 && now["hit_tokens"] == 0)
    frame += "No hits yet. An engine asks only for what its own prefix cache lacks.\n\n";
  // Reserve four more lines: two table headers, a blank line and the cursor's line.
  const std::size_t used_lines = static_cast<std::size_t>(std::ranges::count(frame, '\n')) + 4;
  const std::size_t free_lines = std::max(height, used_lines + 2) - used_lines;
  const std::size_t node_lines =
      std::clamp<std::size_t>(nodes.ok() ? nodes->size() : 1, 1, free_lines / 2);
  frame += truncate_table(namespace_table(namespaces), free_lines - node_lines) + "\n";
  frame += nodes.ok() ? truncate_table(format_table(*nodes), node_lines)
                      : fmt::format("no list of nodes: {}\n", printable(nodes.error().message));
  last = std::move(now);
  return frame;
}

// Each frame restores the terminal's modes, so no signal handler has to.
void redraw(std::string_view frame) {
  std::string output = "\x1b[H\x1b[?7l";  // Move to the top, and turn line wrapping off.
  for (const char character : frame)
    output += character == '\n' ? "\x1b[K\n" : std::string(1, character);
  fmt::print("{}\x1b[J\x1b[?7h", output);
}

Status run_top(TopFlags& flags) {
  if (!(flags.interval_seconds >= 0.05 && flags.interval_seconds <= 3600))
    return invalid("--interval is {}; give 0.05 to 3600 seconds", flags.interval_seconds);
  TIFFIN_LET(address, flags.node.find_address());
  flags.node.address = address;
  TIFFIN_LET(client, flags.node.connect());
  TIFFIN_LET(last, take_sample(client));
  // Show the first frame quickly, even if the interval is long.
  for (double pause = flags.once ? flags.interval_seconds : std::min(flags.interval_seconds, 0.2);;
       pause = flags.interval_seconds) {
    std::this_thread::sleep_for(std::chrono::duration<double>(pause));
    winsize window{};
    const bool is_live = !flags.once && ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0;
    const Result<std::string> frame =
        next_frame(client, flags, last, window.ws_row != 0 ? window.ws_row : SIZE_MAX);
    if (flags.once && !frame.ok()) return frame.error();
    const std::string shown = frame.ok() ? *frame : printable(frame.error().message) + "\n";
    if (is_live) {
      redraw(shown);
    } else {
      fmt::print("{}{}", shown, flags.once ? "" : "\n");
    }
    if (std::fflush(stdout) != 0) return errno_error("write to standard output");
    if (flags.once) return {};
  }
}

}  // namespace

void add_top(CLI::App& app, Status& status) {
  auto flags = std::make_shared<TopFlags>();
  CLI::App& command =
      *app.add_subcommand("top", "Watch a node's hit ratio, throughput, tiers and namespaces");
  flags->node.add_to(command);
  command.add_option("--interval", flags->interval_seconds, "Seconds between updates")
      ->capture_default_str();
  command.add_flag("--once", flags->once, "Print one interval and exit");
  command.callback([flags, &status] { status = run_top(*flags); });
}

}  // namespace tiffin::cli

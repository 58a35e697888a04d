#include "apps/cli/tables.h"

#include <algorithm>

#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

std::string format_usage(std::uint64_t used, std::uint64_t capacity) {
  return capacity == 0 ? "-"
                       : fmt::format("{}% of {}", used * 100 / capacity, format_size(capacity));
}

std::string or_dash(const std::string& text) { return text.empty() ? "-" : printable(text); }

}  // namespace

std::string one_line(std::string text) {
  std::ranges::replace_if(text, [](unsigned char byte) { return byte < ' ' || byte == 0x7f; }, '?');
  return text;
}

std::string format_duration(std::uint64_t seconds) {
  return fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

std::string format_percent(double part, double whole) {
  return whole > 0 ? fmt::format("{:.1f}%", 100 * part / whole) : "-";
}

std::string format_table(std::span<const TableRow> rows) {
  std::vector<std::size_t> widths;
  for (const TableRow& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const TableRow& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i)
      text += fmt::format("{:<{}}  ", row[i], widths[i]);
    text += row.back() + "\n";
  }
  return text;
}

std::string format_table(std::span<const NodeInfo> nodes) {
  std::vector<TableRow> rows{{"address", "host", "release", "health", "objects", "memory", "disk"}};
  for (const NodeInfo& node : nodes) {
    rows.push_back({or_dash(node.address), or_dash(node.host), or_dash(node.release),
                    printable(node.health),
                    node.memory_capacity_bytes != 0 ? std::to_string(node.objects) : "-",
                    format_usage(node.memory_used_bytes, node.memory_capacity_bytes),
                    format_usage(node.disk_used_bytes, node.disk_capacity_bytes)});
  }
  return format_table(rows);
}

}  // namespace tiffin::cli

#include "apps/cli/tables.h"

#include <algorithm>

#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::cli {
namespace {

std::string fill(std::uint64_t used, std::uint64_t capacity) {
  return capacity == 0 ? "-"
                       : fmt::format("{}% of {}", used * 100 / capacity, format_size(capacity));
}

}  // namespace

std::string table_of(std::span<const TableRow> rows) {
  std::vector<std::size_t> widths;
  for (const TableRow& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t at = 0; at < row.size(); ++at)
      widths[at] = std::max(widths[at], row[at].size());
  }
  std::string text;
  for (const TableRow& row : rows) {
    for (std::size_t at = 0; at + 1 < row.size(); ++at)
      text += fmt::format("{:<{}}  ", row[at], widths[at]);
    text += row.back() + "\n";
  }
  return text;
}

std::string table_of(std::span<const NodeInfo> nodes) {
  std::vector<TableRow> rows{{"address", "host", "release", "health", "objects", "memory", "disk"}};
  for (const NodeInfo& node : nodes) {
    rows.push_back({node.address.empty() ? "-" : printable(node.address), printable(node.host),
                    printable(node.release), printable(node.health),
                    node.memory_capacity_bytes != 0 ? std::to_string(node.objects) : "-",
                    fill(node.memory_used_bytes, node.memory_capacity_bytes),
                    fill(node.disk_used_bytes, node.disk_capacity_bytes)});
  }
  return table_of(rows);
}

}  // namespace tiffin::cli

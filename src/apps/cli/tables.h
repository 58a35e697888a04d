// Formats tables with aligned columns for the terminal.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "tiffin/types.h"

namespace tiffin::cli {

using TableRow = std::vector<std::string>;

std::string format_table(std::span<const TableRow> rows);
std::string format_table(std::span<const NodeInfo> nodes);

}  // namespace tiffin::cli

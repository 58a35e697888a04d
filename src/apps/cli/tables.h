// Formats tables with aligned columns for the terminal.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "tiffin/types.h"

namespace tiffin::cli {

using TableRow = std::vector<std::string>;

// For another program's text, which must not reach the terminal as control characters.
std::string one_line(std::string text);
std::string format_duration(std::uint64_t seconds);  // As H:MM:SS.
std::string format_percent(double part, double whole);
std::string format_table(std::span<const TableRow> rows);
std::string format_table(std::span<const NodeInfo> nodes);

}  // namespace tiffin::cli

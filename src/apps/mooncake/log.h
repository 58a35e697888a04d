// Prints the causes of failures to standard error, because Mooncake's callers get only an error
// code, and often ignore it.
#pragma once

#include <cstdint>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::mooncake {

// From now on, also prints this process's library log (util/log.h). A repeated call does nothing.
void print_library_log();
void log(std::string_view text);
// Prints each text once per process. Every text is remembered, so there must be few of them.
void log_once(std::string_view text);
// Returns Mooncake's code for the error, and prints it, at most once a second for each Code.
std::int64_t report_error(const Error& error);

}  // namespace tiffin::mooncake

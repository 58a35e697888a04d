// Prints the process's log on standard error, for `tiffin serve`.
#pragma once

#include <cstdint>

#include "util/log.h"

namespace tiffin::cli {

enum class LogFormat : std::uint8_t { kText, kJson };

// Returns a handler that prints each message as one line, with its time in UTC and its level. If
// standard error is closed or full, the handler drops messages and later logs how many. The process
// must ignore SIGPIPE.
LogSink::Handler make_stderr_log_handler(LogFormat format);

}  // namespace tiffin::cli

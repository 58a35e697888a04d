// Mooncake's callers get a bare code, and often ignore it. So the causes go to standard error.
#pragma once

#include <cstdint>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::mooncake {

// From now on, also prints this process's library log (util/log.h). A repeated call does nothing.
void print_library_log();
void log(std::string_view text);
// Once in the life of the process. `text` is one of a fixed few.
void log_once(std::string_view text);
// Also logs it, but no more than one error of its kind in a second.
std::int64_t code_of(const Error& error);

}  // namespace tiffin::mooncake

// The subcommands of `tiffin`. Each add_ function registers some, and the one that runs stores its
// result in `status`.
#pragma once

#include <CLI/App.hpp>
#include <span>

#include "tiffin/result.h"

namespace tiffin::cli {

using Arguments = std::span<char* const>;  // Those of main().

void add_serve(CLI::App& app, Arguments arguments, Status& status);
void add_stop(CLI::App& app, Status& status);
void add_doctor(CLI::App& app, Status& status);
void add_object_commands(CLI::App& app, Status& status);
void add_namespaces(CLI::App& app, Status& status);
void add_warm(CLI::App& app, Status& status);
void add_retention_commands(CLI::App& app, Status& status);
void add_cluster_commands(CLI::App& app, Status& status);
void add_check(CLI::App& app, Status& status);
void add_disk_commands(CLI::App& app, Status& status);
void add_plan(CLI::App& app, Status& status);
void add_replay(CLI::App& app, Status& status);
void add_monitor_commands(CLI::App& app, Status& status);
void add_top(CLI::App& app, Status& status);
void add_bench(CLI::App& app, Status& status);

// Prints the error that ends the command: as a log line for `serve --log-format json`, and
// otherwise as "tiffin: MESSAGE".
void print_fatal_error(const CLI::App& app, std::string_view message);

}  // namespace tiffin::cli

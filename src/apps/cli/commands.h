// Each function adds its subcommands, which leave their outcome in `status` when they have run.
#pragma once

#include <CLI/App.hpp>

#include "tiffin/result.h"

namespace tiffin::cli {

void add_serve(CLI::App& app, Status& status);
void add_doctor(CLI::App& app, Status& status);
void add_object_commands(CLI::App& app, Status& status);
void add_cluster_commands(CLI::App& app, Status& status);
void add_check(CLI::App& app, Status& status);
void add_disk_commands(CLI::App& app, Status& status);
void add_plan(CLI::App& app, Status& status);
void add_replay(CLI::App& app, Status& status);
void add_monitor_commands(CLI::App& app, Status& status);
void add_top(CLI::App& app, Status& status);
void add_bench(CLI::App& app, Status& status);

}  // namespace tiffin::cli

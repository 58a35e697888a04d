// The entry point of the `tiffin` command, which runs one subcommand and reports its error.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <exception>

#include "apps/cli/commands.h"
#include "apps/cli/settings.h"
#include "util/errors.h"

namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

int run(int argc, char** argv) {
  CLI::App app("Tiffin: a KV-cache store for LLM inference.", "tiffin");
  app.set_version_flag("--version", "tiffin " TIFFIN_VERSION);
  app.require_subcommand(0, 1);
  tiffin::Status status;
  tiffin::cli::add_serve(app, {argv, static_cast<std::size_t>(argc)}, status);
  tiffin::cli::add_stop(app, status);
  tiffin::cli::add_doctor(app, status);
  tiffin::cli::add_object_commands(app, status);
  tiffin::cli::add_namespaces(app, status);
  tiffin::cli::add_warm(app, status);
  tiffin::cli::add_retention_commands(app, status);
  tiffin::cli::add_cluster_commands(app, status);
  tiffin::cli::add_top(app, status);
  tiffin::cli::add_monitor_commands(app, status);
  tiffin::cli::add_check(app, status);
  tiffin::cli::add_disk_commands(app, status);
  tiffin::cli::add_plan(app, status);
  tiffin::cli::add_replay(app, status);
  tiffin::cli::add_bench(app, status);
  tiffin::cli::expand_home_in_paths(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    // Report a misspelt flag first, since it is often the reason that a required one is missing.
    status = tiffin::cli::check_for_typos(app);
    if (status.ok()) status = tiffin::invalid("{}; see --help", tiffin::printable(error.what()));
  } catch (const tiffin::cli::SettingError& bad) {
    status = bad.error;
  } catch (const std::exception& error) {
    status = tiffin::fail(tiffin::Code::kUnavailable, "{}", error.what());
  }
  if (status.ok() && app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kBadUsage;
  }
  if (status.ok()) return 0;
  tiffin::cli::print_fatal_error(app, status.error().message);
  return status.error().code == tiffin::Code::kInvalidArgument ? kBadUsage : kFailed;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tiffin: %s\n", error.what());
    return kFailed;
  }
}

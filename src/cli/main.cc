#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <exception>

#include "cli/commands.h"

namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

int run(int argc, char** argv) {
  CLI::App app("Tiffin: a KV-cache store for LLM inference.", "tiffin");
  app.set_version_flag("--version", "tiffin " TIFFIN_VERSION);
  app.require_subcommand(0, 1);
  tiffin::Status status;
  tiffin::cli::add_serve(app, status);
  tiffin::cli::add_object_commands(app, status);
  tiffin::cli::add_cluster_commands(app, status);
  tiffin::cli::add_check(app, status);
  tiffin::cli::add_plan(app, status);
  tiffin::cli::add_bench(app, status);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kBadUsage;
  }
  if (status.ok()) return 0;
  fmt::print(stderr, "tiffin: {}\n", status.error().message);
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

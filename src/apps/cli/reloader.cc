#include "apps/cli/reloader.h"

#include <fmt/ranges.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <set>

#include "util/log.h"

namespace tiffin::cli {
namespace {

std::vector<std::string> files_of(const ServeFlags& flags) {
  std::vector files{flags.sources->config_path, flags.token_file.value_or(""),
                    flags.tenants_file.value_or("")};
  std::erase(files, "");
  return files;
}

}  // namespace

Reloader::Reloader(const Node& node, Arguments arguments, const ServeFlags& flags,
                   Settings settings)
    : node_(node),
      arguments_(arguments),
      initial_settings_(std::move(settings)),
      files_(files_of(flags)) {}

void Reloader::reload() {
  loaded_ = describe_files();
  if (const Status applied = parse_and_apply(); !applied.ok())
    log_error("the settings were not reloaded, so the earlier ones stay: {}",
              applied.error().message);
}

void Reloader::reload_if_changed() {
  const std::string previous = std::exchange(last_seen_, describe_files());
  if (last_seen_ == previous && last_seen_ != loaded_) reload();
}

Status Reloader::parse_and_apply() {
  for (const std::string& file : files_) {
    // A pipe would now be empty, which would read as no quotas and no tenants.
    std::error_code missing;
    if (std::filesystem::is_other(file, missing))
      return invalid("'{}' cannot be read twice; give a regular file", printable(file));
  }
  CLI::App app;
  CLI::App& command = *app.add_subcommand("serve");
  const std::shared_ptr<const ServeFlags> flags = add_serve_flags(command);
  expand_home_in_paths(app);
  try {
    app.parse(static_cast<int>(arguments_.size()), arguments_.data());
  } catch (const std::exception& error) {
    return invalid("{}", error.what());
  }
  files_ = files_of(*flags);
  TIFFIN_LET(options, parse_node_options(*flags));
  TIFFIN_TRY(flags->http.check_token_differs(options.network));
  TIFFIN_TRY(node_.reconfigure(options));
  log_info("reloaded the settings: {} tenants, {} quotas and {} maximum ages",
           options.network.tenants ? options.network.tenants->size() : 0, options.quotas.size(),
           options.max_ages.size());
  warn_of_ignored_changes(given_settings(command));
  return {};
}

void Reloader::warn_of_ignored_changes(const Settings& settings) const {
  std::vector<std::pair<std::string, std::vector<std::string>>> differences;
  std::ranges::set_symmetric_difference(initial_settings_, settings,
                                        std::back_inserter(differences));
  std::set<std::string> names;
  for (const auto& [name, values] : differences) names.insert(name);
  for (const char* const reloaded : {"token-file", "tenants", "quota", "max-age"})
    names.erase(reloaded);
  if (!names.empty()) log_warning("restart the node to change: {}", fmt::join(names, ", "));
}

// Kubernetes replaces a mounted file by changing a link, which gives another inode.
std::string Reloader::describe_files() const {
  std::string description;
  for (const std::string& file : files_) {
    struct stat status{};
    ::stat(file.c_str(), &status);
    description += fmt::format("{} {} {}.{};", status.st_ino, status.st_size, status.st_ctim.tv_sec,
                               status.st_ctim.tv_nsec);
  }
  return description;
}

}  // namespace tiffin::cli

// Reads the settings of `tiffin serve` again, and applies those that a running node can change.
#pragma once

#include "apps/cli/commands.h"
#include "apps/cli/serve_flags.h"

namespace tiffin::cli {

class Reloader {
 public:
  // `flags` and `settings` are those that the node started with.
  Reloader(const Node& node, Arguments arguments, const ServeFlags& flags, Settings settings);

  // Logs the outcome. After an error, the node keeps its earlier settings.
  void reload();
  // Call this at intervals. It reloads once changed files have stayed the same for one interval, so
  // that it does not apply a file that is half written.
  void reload_if_changed();

 private:
  Status parse_and_apply();
  void warn_of_ignored_changes(const Settings& settings) const;
  std::string describe_files() const;

  const Node& node_;
  Arguments arguments_;
  Settings initial_settings_;
  std::vector<std::string> files_;
  // These are results of describe_files(). `loaded_` starts empty, because a file may have changed
  // while the node started.
  std::string loaded_;
  std::string last_seen_;
};

}  // namespace tiffin::cli

// Lets a command's flags come from the environment and from a TOML file.
#pragma once

#include <CLI/App.hpp>
#include <exception>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tiffin/result.h"

namespace tiffin::cli {

// Thrown through CLI11, whose callbacks have no other way to fail.
struct SettingError : std::exception {
  explicit SettingError(Error cause) : error(std::move(cause)) {}
  const char* what() const noexcept override { return error.message.c_str(); }

  Error error;
};

struct SettingSources {
  std::string config_path;
  std::vector<std::string> warnings;  // The command logs them once its log is set up.
};

// Call this before adding the command's flags. Each configurable `--some-flag` can then also be set
// by the variable TIFFIN_SOME_FLAG or the config key `some-flag`. The flag's type name determines
// how the value is read:
//   PATH, FILE, DIR   a path in the config is relative to the config's folder
//   SIZE              validated while the config is read, so that an error has a line number
//   OCTAL             may be a TOML integer such as 0o660
//   NAME=...          may be a TOML table
// Parsing the command fills the result.
std::shared_ptr<const SettingSources> add_settings(CLI::App& command);

using Settings = std::map<std::string, std::vector<std::string>>;

// Returns the values of the configurable flags that any source has set, by their long names.
Settings given_settings(CLI::App& command);

// A CLI11 validator for flags whose value must not be empty.
inline std::string reject_empty(const std::string& value) {
  return value.empty() ? "it is empty; give a value, or leave it out" : "";
}

// Call this after adding all commands. A flag of type PATH, FILE or DIR may then begin with ~.
void expand_home_in_paths(CLI::App& app);

// Call this after a failed parse. Fails with a suggestion if a command or a flag is unknown.
Status check_for_typos(CLI::App& app);

}  // namespace tiffin::cli

// Lets a command's flags come from the environment and from a TOML file.
#pragma once

#include <CLI/App.hpp>
#include <exception>
#include <utility>

#include "tiffin/result.h"

namespace tiffin::cli {

// Thrown through CLI11, whose callbacks have no other way to fail.
struct BadSetting : std::exception {
  explicit BadSetting(Error cause) : error(std::move(cause)) {}
  const char* what() const noexcept override { return error.message.c_str(); }

  Error error;
};

// Call it before adding the flags. Each configurable `--some-flag` then has the variable
// TIFFIN_SOME_FLAG and the key `some-flag`. Its type name says how they are read:
//   PATH, FILE, DIR   relative to the config's folder
//   SIZE              checked at once, so that the error has a line
//   OCTAL             may be a TOML integer such as 0o660
//   NAME=...          may be a table
void add_settings(CLI::App& command);

// Call it after adding all commands. A flag of type PATH, FILE or DIR may then begin with ~.
void expand_home_in_paths(CLI::App& app);

// After a parse that failed: an error, with a suggestion, if a command or a flag is unknown.
Status check_spelling(CLI::App& app);

}  // namespace tiffin::cli

// Declares `tiffin hidden list`, `restore` and `discard`. They manage the hard pins that a node
// hides because its cluster could not confirm that they are current.
#pragma once

#include <CLI/App.hpp>

#include "tiffin/result.h"

namespace tiffin::cli {

void add_hidden_commands(CLI::App& app, Status& status);

}  // namespace tiffin::cli

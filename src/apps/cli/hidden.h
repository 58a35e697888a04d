#pragma once

#include <CLI/App.hpp>

#include "tiffin/result.h"

namespace tiffin::cli {

// `tiffin hidden list`, `restore` and `discard`.
void add_hidden_commands(CLI::App& app, Status& status);

}  // namespace tiffin::cli

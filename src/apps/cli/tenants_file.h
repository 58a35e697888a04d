// Reads the file of `tiffin serve --tenants`. docs/operations/tenants.md describes it.
#pragma once

#include <string>

#include "tiffin/node.h"

namespace tiffin::cli {

// Sets the tenants of `options`, and adds their limits to those that it has.
Status read_tenants_file(const std::string& path, NodeOptions& options);

}  // namespace tiffin::cli

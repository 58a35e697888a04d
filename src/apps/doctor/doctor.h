// Checks whether a host can run a node with the given options. The checks create no files and take
// no locks, so they are safe while that node is running.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tiffin/node.h"

namespace tiffin::doctor {

enum class Level : std::uint8_t {
  kOk,
  kNote,     // Fine, unless the operator expected otherwise.
  kWarning,  // The node would run, but more slowly or less safely.
  kFailure,  // The node would not start, or would not have its configured capacity.
};

struct Finding {
  std::string check;
  Level level;
  std::string text;
  std::string remedy = {};  // Set for every level except kOk.
};

using Findings = std::vector<Finding>;

// Binds the HTTP port and releases it. Returns the URL, or an empty string if HTTP is not enabled.
using TryHttp = std::function<Result<std::string>()>;

Findings run_checks(const NodeOptions& options, const TryHttp& try_http);

}  // namespace tiffin::doctor

// Checks a host against a node's options. It leaves nothing behind and takes no lock, so it can run
// beside that node.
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
  kWarning,  // The node would run, but slower or at a risk.
  kFailure,  // It would not start, or could not hold what it was given.
};

struct Finding {
  std::string check;
  Level level;
  std::string text;
  std::string remedy = {};  // All but kOk have one.
};

using Findings = std::vector<Finding>;

// Binds the HTTP port and lets it go. Gives its URL, or nothing if there is to be none.
using TryHttp = std::function<Result<std::string>()>;

Findings examine(const NodeOptions& options, const TryHttp& try_http);

}  // namespace tiffin::doctor

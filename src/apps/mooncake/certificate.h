// The TLS identity that a pool's master and its callers share.
#pragma once

#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::mooncake {

// A self-signed Ed25519 certificate and its key, in PEM. Both follow from the token alone, so every
// host that has the token makes the same ones, and the token itself is never sent.
Result<std::string> certificate_of(std::string_view token);

}  // namespace tiffin::mooncake

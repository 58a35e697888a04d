// Derives the TLS certificate that the master and its clients share.
#pragma once

#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::mooncake {

// Returns a self-signed Ed25519 certificate and its key, in PEM. Both depend only on the token, so
// every host that has the token derives the same ones, and the token itself is never sent.
Result<std::string> certificate_of(std::string_view token);

}  // namespace tiffin::mooncake

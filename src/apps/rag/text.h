// Decodes users' bytes into normalized text, and makes digests and random ids.
#pragma once

#include <string>
#include <string_view>

#include "apps/http/outcome.h"

namespace tiffin::rag {

// Returns UTF-8 without a byte-order mark and with "\n" line endings. Without a `charset`, the
// input must be UTF-8, or UTF-16 with a byte-order mark. `what` names the input in error messages.
http::Outcome<std::string> decode_text(std::string_view bytes, std::string_view what,
                                       std::string_view charset = {});

std::string_view without_trailing_space(std::string_view text);

// These return 32 hexadecimal digits.
std::string digest_of(std::string_view text);
std::string random_id();

}  // namespace tiffin::rag

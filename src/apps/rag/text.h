// The one place where users' bytes become text.
#pragma once

#include <string>
#include <string_view>

#include "apps/http/outcome.h"

namespace tiffin::service {

// UTF-8 with no byte-order mark, and lines that end in "\n". Without a `charset`, the bytes are
// UTF-8, or UTF-16 behind its mark. `what` names them in errors.
http::Outcome<std::string> decode_text(std::string_view bytes, std::string_view what,
                                       std::string_view charset = {});

std::string_view without_trailing_space(std::string_view text);

// These give 32 hexadecimal digits.
std::string digest_of(std::string_view text);
std::string random_name();

}  // namespace tiffin::service

// Reads and creates tokens, and signs with the secret that is derived from a token.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tiffin/result.h"

namespace tiffin::transport {

// Returns the file's one line that is not blank. The file may be in UTF-8 or UTF-16.
Result<std::string> read_token_file(const std::string& path);

inline constexpr std::size_t kMaxTokens = 8;

// The same, for a file that may list up to kMaxTokens. The first is the one to present.
Result<std::vector<std::string>> read_tokens(const std::string& path);
// Checks a token that is one of several. A comment or a heading must not pass for a token.
Status check_listed_token(std::string_view token);

// Like read_token_file, but rejects a file that another user owns, or can read or write.
Result<std::string> read_private_token(const std::string& path);

// As read_private_token, but a missing file is first made with a random token and mode 600, and
// missing folders with mode 700. Processes that race all get the same token.
Result<std::string> read_or_create_token(const std::string& path);

// The name of the token that a node on loopback and its callers use, if they are given none.
inline constexpr std::string_view kNodeTokenName = "node";

// The file NAME.token in the user's state folder.
Result<std::string> default_token_path(std::string_view name);

// Derives the secret from a token, ignoring whitespace around it. An empty token gives no secret.
Result<std::string> secret_of(std::string_view token);

// HMAC-SHA-256.
std::string sign(std::string_view secret, std::string_view purpose, std::string_view text);
// Compares in constant time.
bool is_same_signature(std::string_view one, std::string_view other);
Result<std::string> make_nonce();

}  // namespace tiffin::transport

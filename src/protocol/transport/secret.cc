#include "protocol/transport/secret.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "util/fd.h"
#include "util/paths.h"

namespace tiffin::transport {
namespace {

constexpr std::size_t kMaxTokenBytes = 1024;
constexpr std::size_t kMinListedTokenBytes = 16;
constexpr std::size_t kMaxFileBytes = 4 * kMaxTokenBytes;
constexpr std::size_t kSignatureBytes = 32;
constexpr std::string_view kTokenAdvice = "make one with `openssl rand -hex 32`";

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

// Converts text with a UTF-16 byte order mark. Anything but ASCII becomes NUL, which no token has.
std::string utf16_to_ascii(std::string_view text) {
  const bool big_endian = text.starts_with("\xfe\xff");
  if (!big_endian && !text.starts_with("\xff\xfe")) return std::string(text);
  std::string narrow;
  for (std::size_t i = 2; i + 1 < text.size(); i += 2) {
    const char low = text[i + (big_endian ? 1 : 0)];
    const bool is_ascii = text[i + (big_endian ? 0 : 1)] == 0 && (low & 0x80) == 0;
    narrow += is_ascii ? low : '\0';
  }
  return narrow;
}

bool is_one_line_of_text(std::string_view token) {
  return token.size() <= kMaxTokenBytes && std::ranges::none_of(token, [](char character) {
           return static_cast<unsigned char>(character) < 0x20;
         });
}

std::string read_action(const std::string& path) {
  return fmt::format("read the token file '{}'", printable(path));
}

Result<Fd> open_token_file(const std::string& path, int flags) {
  Result<Fd> file = Fd::open(read_action(path),
                             [&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | flags); });
  if (!file.ok()) return invalid("{}; {}", file.error().message, kTokenAdvice);
  return file;
}

Result<std::string> read_text(const Fd& file, const std::string& path) {
  std::string text(kMaxFileBytes + 1, '\0');
  std::size_t size = 0;
  for (ssize_t count = 1; count > 0 && size < text.size();
       size += static_cast<std::size_t>(count)) {
    count = ::read(file.get(), &text[size], text.size() - size);
    if (count < 0) return invalid("{}; {}", errno_error(read_action(path)).message, kTokenAdvice);
  }
  return size > kMaxFileBytes ? "" : std::string(trimmed(utf16_to_ascii({text.data(), size})));
}

Error not_one_line_error(const std::string& path) {
  return invalid("the token file '{}' must hold one line of text, of up to {} bytes; {}",
                 printable(path), kMaxTokenBytes, kTokenAdvice);
}

Result<std::string> read_token(const Fd& file, const std::string& path) {
  TIFFIN_LET(token, read_text(file, path));
  if (token.empty() || !is_one_line_of_text(token)) return not_one_line_error(path);
  return token;
}

// The token is written under another name and then linked, so a reader never sees a part of it, and
// the first link wins.
Status create_token_file(const std::string& path) {
  TIFFIN_LET(random, make_nonce());
  std::string text;
  for (const char byte : random) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  text += '\n';
  std::filesystem::path folder;
  for (const std::filesystem::path& part : std::filesystem::path(path).parent_path()) {
    folder /= part;
    ::mkdir(folder.c_str(), 0700);  // If this fails for a missing folder, so does the next step.
  }
  const std::string action = fmt::format("create the token file '{}'", printable(path));
  std::string temporary_path = path + ".XXXXXX";
  TIFFIN_LET(file, Fd::open(action, [&] { return ::mkostemp(temporary_path.data(), O_CLOEXEC); }));
  const bool exists = ::write(file.get(), text.data(), text.size()) == std::ssize(text) &&
                      ::fsync(file.get()) == 0 &&
                      (::link(temporary_path.c_str(), path.c_str()) == 0 || errno == EEXIST);
  Status created = exists ? Status() : errno_error(action);
  ::unlink(temporary_path.c_str());
  return created;
}

}  // namespace

Result<std::string> read_token_file(const std::string& path) {
  TIFFIN_LET(expanded, expand_home(path));
  TIFFIN_LET(file, open_token_file(expanded, 0));
  return read_token(file, expanded);
}

Result<std::vector<std::string>> read_tokens(const std::string& path) {
  TIFFIN_LET(expanded, expand_home(path));
  TIFFIN_LET(file, open_token_file(expanded, 0));
  TIFFIN_LET(text, read_text(file, expanded));
  if (!text.empty() && is_one_line_of_text(text)) return std::vector{text};
  std::vector<std::string> tokens;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (!trimmed(line).empty()) tokens.emplace_back(trimmed(line));
  }
  const auto is_token = [](const std::string& token) { return check_listed_token(token).ok(); };
  if (!tokens.empty() && tokens.size() <= kMaxTokens && std::ranges::all_of(tokens, is_token))
    return tokens;
  return invalid(
      "the token file '{}' must hold one line of text, of up to {} bytes, or up to {} lines of {} "
      "or "
      "more characters without spaces; {}",
      printable(expanded), kMaxTokenBytes, kMaxTokens, kMinListedTokenBytes, kTokenAdvice);
}

Status check_listed_token(std::string_view token) {
  if (token.size() >= kMinListedTokenBytes && is_one_line_of_text(token) &&
      token.find(' ') == std::string_view::npos)
    return {};
  return invalid("a token needs {} to {} characters, without spaces; {}", kMinListedTokenBytes,
                 kMaxTokenBytes, kTokenAdvice);
}

Result<std::string> read_private_token(const std::string& path) {
  TIFFIN_LET(file, open_token_file(path, O_NONBLOCK));
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) return errno_error(read_action(path));
  if (status.st_uid != ::geteuid()) {
    return invalid("the token file '{}' belongs to another user (uid {}); remove it",
                   printable(path), status.st_uid);
  }
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    return invalid(
        "other users can read or write the token file '{}'; remove it to get a new token, or run "
        "`chmod 600` on it",
        printable(path));
  }
  return read_token(file, path);
}

Result<std::string> read_or_create_token(const std::string& path) {
  if (::access(path.c_str(), F_OK) != 0) {
    if (const Status created = create_token_file(path); !created.ok()) {
      return invalid("{}; set XDG_STATE_HOME to a folder that you can write to, or give a token",
                     created.error().message);
    }
  }
  return read_private_token(path);
}

Result<std::string> default_token_path(std::string_view name) {
  TIFFIN_LET(folder, state_folder());
  return fmt::format("{}/{}.token", folder, name);
}

Result<std::string> secret_of(std::string_view token) {
  if (token.empty()) return std::string();
  token = trimmed(token);
  if (token.empty() || !is_one_line_of_text(token)) {
    return invalid("a token is one line of text, of up to {} bytes; {}", kMaxTokenBytes,
                   kTokenAdvice);
  }
  return sign(token, "tiffin secret", {});
}

std::string sign(std::string_view secret, std::string_view purpose, std::string_view text) {
  const std::string message = fmt::format("{}\n{}", purpose, text);
  std::string signature(kSignatureBytes, '\0');
  ::HMAC(::EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
         reinterpret_cast<const unsigned char*>(message.data()), message.size(),
         reinterpret_cast<unsigned char*>(signature.data()), nullptr);
  return signature;
}

bool is_same_signature(std::string_view one, std::string_view other) {
  return one.size() == other.size() && ::CRYPTO_memcmp(one.data(), other.data(), one.size()) == 0;
}

Result<std::string> make_nonce() {
  std::string nonce(kSignatureBytes, '\0');
  if (::getrandom(nonce.data(), nonce.size(), 0) != std::ssize(nonce)) {
    return errno_error("get random bytes");
  }
  return nonce;
}

}  // namespace tiffin::transport

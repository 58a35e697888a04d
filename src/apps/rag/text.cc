#include "apps/rag/text.h"

#include <fmt/format.h>
#include <iconv.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "util/random.h"

namespace tiffin::rag {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr std::string_view kSaveAsText = "save it as plain text, in UTF-8 or in UTF-16 with a BOM";

http::Outcome<std::string> to_utf8(std::string_view bytes, std::string_view what,
                                   const std::string& charset) {
  iconv_t converter = ::iconv_open("UTF-8", charset.c_str());
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    return problem(http::kUnsupportedMediaType, "{} has the unknown charset '{}'; {}", what,
                   printable(charset), kSaveAsText);
  }
  std::string text(4 * bytes.size(), '\0');
  char* from = const_cast<char*>(bytes.data());
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t output_left = text.size();
  ::iconv(converter, &from, &unread, &to, &output_left);
  ::iconv_close(converter);
  if (unread > 0) {
    return problem(http::kUnsupportedMediaType, "{} is not text in {}, from byte {} on; {}", what,
                   printable(charset), bytes.size() - unread, kSaveAsText);
  }
  text.resize(text.size() - output_left);
  return text;
}

// The only control characters allowed in text are BEL, backspace, whitespace, DOS's EOF and ESC.
bool is_binary(char character) {
  const auto code = static_cast<unsigned char>(character);
  return code < '\a' || (code > '\r' && code < ' ' && code != 0x1a && code != 0x1b);
}

}  // namespace

http::Outcome<std::string> decode_text(std::string_view bytes, std::string_view what,
                                       std::string_view charset) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) charset = "UTF-16";
  if (bytes.starts_with(kByteOrderMark) || charset.empty()) charset = "UTF-8";
  TIFFIN_LET(decoded, to_utf8(bytes, what, std::string(charset)));
  if (const auto found = std::ranges::find_if(decoded, is_binary); found != decoded.end()) {
    return problem(http::kUnsupportedMediaType, "{} is binary: it has the byte {:#04x}; {}", what,
                   int{*found}, kSaveAsText);
  }
  std::string_view rest = decoded;
  while (rest.starts_with(kByteOrderMark)) rest.remove_prefix(kByteOrderMark.size());
  std::string text;
  char previous = 0;
  for (const char character : rest) {
    if (character != '\n' || previous != '\r') text += character == '\r' ? '\n' : character;
    previous = character;
  }
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  return text.substr(0, text.find_last_not_of(" \t\n\v\f\x1a") + 1);
}

std::string digest_of(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  ::SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + digest.size() / 2, ""));
}

std::string random_id() { return fmt::format("{:016x}{:016x}", random_uint64(), random_uint64()); }

}  // namespace tiffin::rag

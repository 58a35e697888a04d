#include "util/errors.h"

#include <cerrno>
#include <system_error>

namespace tiffin {
namespace {

// The length of the printable UTF-8 character that starts `text`, or 0.
std::size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f && lead != '\\' ? 1 : 0;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const std::size_t length = 2U + (lead >= 0xe0 ? 1U : 0U) + (lead >= 0xf0 ? 1U : 0U);
  if (text.size() < length) return 0;
  std::uint32_t point = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((static_cast<unsigned char>(next) & 0xc0U) != 0x80) return 0;
    point = point << 6U | (static_cast<unsigned char>(next) & 0x3fU);
  }
  constexpr std::uint32_t kSmallest[] = {0, 0, 0xa0, 0x800, 0x10000};
  const bool surrogate = point >= 0xd800 && point <= 0xdfff;
  return point >= kSmallest[length] && point <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

Error errno_error(std::string_view action) {
  const int number = errno;
  const bool out_of_descriptors = number == EMFILE || number == ENFILE;
  return fail(Code::kUnavailable, "cannot {}: {}{}", action,
              std::generic_category().message(number),
              out_of_descriptors ? "; raise the limit with `ulimit -n`" : "");
}

std::string printable(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    if (length == 0) {
      escaped += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
      text.remove_prefix(1);
    } else {
      escaped += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return escaped;
}

}  // namespace tiffin

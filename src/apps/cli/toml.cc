#include "apps/cli/toml.h"

#include <fstream>

#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::cli {

Result<toml::table> read_toml_file(const std::string& path, std::string_view what,
                                   std::string_view example) {
  constexpr std::size_t kMaxBytes = kMiB;
  std::string text(kMaxBytes + 1, '\0');
  std::ifstream file(path);
  text.resize(static_cast<std::size_t>(file.read(text.data(), std::ssize(text)).gcount()));
  const std::string shown = printable(path);
  if (!file.is_open() || file.bad())
    return invalid("{}; check the path",
                   errno_error(fmt::format("read the {} '{}'", what, shown)).message);
  if (text.size() > kMaxBytes)
    return invalid("'{}' is larger than {}; give a TOML {}", shown, format_size(kMaxBytes), what);
  if (text.find('\0') != std::string::npos)
    return invalid("'{}' is not UTF-8 text; save it as UTF-8", shown);
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    return invalid("{}:{}: {}; write TOML in UTF-8, such as: {}", shown, error.source().begin.line,
                   printable(error.description()), example);
  }
}

}  // namespace tiffin::cli

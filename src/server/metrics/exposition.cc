#include "server/metrics/exposition.h"

#include "util/errors.h"

namespace tiffin::metrics {

void Exposition::counter(std::string_view name, std::string_view help) {
  begin(fmt::format("{}_total", name), "counter", help);
}

void Exposition::begin(std::string_view name, std::string_view type, std::string_view help) {
  name_ = fmt::format("tiffin_{}", name);
  text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name_, help, type);
}

void Exposition::write_sample(std::string_view suffix, Labels labels, std::string_view value) {
  text_.append(name_).append(suffix);
  char separator = '{';
  for (const auto& [name, text] : labels) {
    text_.append(1, std::exchange(separator, ',')).append(name).append("=\"");
    // printable() returns valid UTF-8 without line breaks, and keeps distinct texts distinct.
    for (const char character : printable(text)) {
      if (character == '\\' || character == '"') text_ += '\\';
      text_ += character;
    }
    text_ += '"';
  }
  text_.append(labels.size() > 0 ? "} " : " ").append(value).append("\n");
}

}  // namespace tiffin::metrics

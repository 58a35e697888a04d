#include "kv/model/config_file.h"

#include <fmt/format.h>
#include <iconv.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "tiffin/model.h"
#include "util/errors.h"
#include "util/sizes.h"

namespace tiffin::model {
namespace {

using nlohmann::json;

Result<std::string> to_utf8(std::string_view text) {
  if (!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF")) return std::string(text);
  iconv_t converter = ::iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) return errno_error("convert from UTF-16");
  std::string source(text);
  std::string converted(2 * text.size(), '\0');
  char* from = source.data();
  char* to = converted.data();
  std::size_t input_left = source.size();
  std::size_t output_left = converted.size();
  ::iconv(converter, &from, &input_left, &to, &output_left);
  ::iconv_close(converter);
  if (input_left > 0) return invalid("the config is not valid UTF-16; save it as UTF-8");
  converted.resize(converted.size() - output_left);
  return converted;
}

// Replaces Infinity and NaN with 0. They are not valid JSON, but Python writes them, for example in
// Mamba's time_step_limit.
void replace_infinities(std::string& text) {
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (in_string) {
      i += text[i] == '\\' ? 1U : 0U;
      continue;
    }
    for (const std::string_view word : {"Infinity", "NaN"}) {
      if (text.compare(i, word.size(), word) != 0) continue;
      text.replace(i, word.size(), fmt::format("{:<{}}", 0, word.size()));
    }
  }
}

}  // namespace

Result<std::string> read_text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kv::kMaxConfigBytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) {
    return invalid("{}; give the path of a model's config.json",
                   errno_error(fmt::format("read '{}'", printable(path.native()))).message);
  }
  text.resize(static_cast<std::size_t>(file.gcount()));
  return text;
}

Result<json> parse_object(std::string_view contents) {
  if (contents.size() > kv::kMaxConfigBytes) {
    return invalid("the config is larger than {}; give the model's config.json",
                   format_size(kv::kMaxConfigBytes));
  }
  TIFFIN_LET(text, to_utf8(contents));
  replace_infinities(text);
  // Deeply nested values are dropped: copying one recurses, and no field of interest is that deep.
  constexpr int kMaxDepth = 16;
  const auto shallow = [](int depth, json::parse_event_t, json&) { return depth <= kMaxDepth; };
  try {
    json parsed = json::parse(text, shallow, true, true);
    if (parsed.is_object()) return Result<json>(std::move(parsed));
    return invalid("the config is not a JSON object; give the model's config.json");
  } catch (const json::exception& error) {
    constexpr std::size_t kMaxShown = 200;
    const std::string_view what = error.what();
    return invalid("the config is not valid JSON ({}); give the model's config.json",
                   printable(what.substr(what.find(' ') + 1, kMaxShown)));
  }
}

}  // namespace tiffin::model

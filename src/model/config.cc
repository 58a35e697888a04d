#include "model/config.h"

#include <fmt/format.h>
#include <iconv.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/sizes.h"
#include "tiffin/model.h"

namespace tiffin::model {
namespace {

using nlohmann::json;

// What Transformers assumes for a field that a file leaves out. A nested config is saved as its
// difference from all defaults, so there the sizes can be missing too.
constexpr std::string_view kDefaults = R"({
  "llama": {"nested": {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                       "num_attention_heads": 32, "max_position_embeddings": 2048}},
  "mistral": {"always": {"num_key_value_heads": 8, "sliding_window": 4096},
              "nested": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
                         "num_attention_heads": 32, "max_position_embeddings": 131072}},
  "gemma2": {"always": {"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
                        "sliding_window_pattern": 2},
             "nested": {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                        "num_attention_heads": 8, "max_position_embeddings": 8192}},
  "gemma3_text": {"always": {"num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
                             "sliding_window_pattern": 6},
                  "nested": {"hidden_size": 2304, "intermediate_size": 9216,
                             "num_hidden_layers": 26, "num_attention_heads": 8,
                             "max_position_embeddings": 131072}},
  "cohere2": {"always": {"sliding_window": 4096, "sliding_window_pattern": 4}},
  "gpt_oss": {"always": {"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2}},
  "qwen2": {"always": {"use_sliding_window": false, "max_window_layers": 28}},
  "qwen3": {"always": {"use_sliding_window": false, "max_window_layers": 28, "head_dim": 128}},
  "qwen3_moe": {"always": {"use_sliding_window": false}},
  "qwen3_next": {"always": {"full_attention_interval": 4, "head_dim": 256}},
  "qwen3_5_text": {"always": {"full_attention_interval": 4, "head_dim": 256}},
  "qwen3_5_moe_text": {"always": {"full_attention_interval": 4, "head_dim": 256}},
  "llama4_text": {"always": {"no_rope_layer_interval": 4, "attention_chunk_size": 8192}}
})";

Result<std::string> in_utf8(std::string_view text) {
  if (!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF")) return std::string(text);
  iconv_t converter = ::iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) return errno_error("convert from UTF-16");
  std::string source(text);
  std::string converted(2 * text.size(), '\0');
  char* from = source.data();
  char* to = converted.data();
  std::size_t left = source.size();
  std::size_t room = converted.size();
  ::iconv(converter, &from, &left, &to, &room);
  ::iconv_close(converter);
  if (left > 0) return invalid("the config is not valid UTF-16; save it as UTF-8");
  converted.resize(converted.size() - room);
  return converted;
}

// Python writes these, as in Mamba's time_step_limit, though JSON has no such numbers.
void replace_infinities(std::string& text) {
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') in_string = !in_string;
    if (in_string) {
      at += text[at] == '\\' ? 1U : 0U;
      continue;
    }
    for (const std::string_view word : {"Infinity", "NaN"}) {
      if (text.compare(at, word.size(), word) != 0) continue;
      text.replace(at, word.size(), fmt::format("{:<{}}", 0, word.size()));
    }
  }
}

Result<json> parse_object(std::string_view given) {
  if (given.size() > kv::kMaxConfigBytes) {
    return invalid("the config is larger than {}; give the model's config.json",
                   format_size(kv::kMaxConfigBytes));
  }
  TIFFIN_LET(text, in_utf8(given));
  replace_infinities(text);
  // Copying a value recurses, and nothing that is read here lies deep.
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

std::optional<std::uint64_t> whole_number(const json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number < 0 || number > 0x1p32 || number != std::floor(number)) return std::nullopt;
  return static_cast<std::uint64_t>(number);
}

void add_missing(json& fields, const json& others) {
  for (const auto& [name, value] : others.items()) fields.emplace(name, value);
}

}  // namespace

Config::Config(json fields, std::shared_ptr<Status> status)
    : fields_(std::make_shared<const json>(std::move(fields))), status_(std::move(status)) {}

Result<Config> Config::parse(std::string_view text) {
  TIFFIN_LET(fields, parse_object(text));
  bool nested = false;
  for (const char* name : {"thinker_config", "text_config", "llm_config", "language_config"}) {
    if (!fields.contains(name) || !fields[name].is_object()) continue;
    json inner = std::move(fields[name]);
    for (const char* inherited : {"dtype", "torch_dtype", "model_type"}) {
      if (inner[inherited].is_null()) inner[inherited] = fields[inherited];
    }
    fields = std::move(inner);
    nested = true;
  }
  std::string type =
      fields["model_type"].is_string() ? fields["model_type"].get<std::string>() : "";
  const json defaults = json::parse(kDefaults);
  if (!defaults.contains(type)) type += "_text";
  const json family = defaults.value(type, json::object());
  add_missing(fields, family.value("always", json::object()));
  if (nested) add_missing(fields, family.value("nested", json::object()));
  return Config(std::move(fields), std::make_shared<Status>());
}

Config Config::for_layer(std::uint64_t layer) const {
  const json* all = find({"per_layer_config"}).second;
  for (int digits = 1; all != nullptr && digits <= 4; ++digits) {
    const auto own = all->find(fmt::format("{:0{}}", layer, digits));
    if (own == all->end() || !own->is_object()) continue;
    json merged = *own;
    for (const auto& [name, value] : fields_->items()) {
      if (!value.is_structured()) merged.emplace(name, value);
    }
    return {std::move(merged), status_};
  }
  return *this;
}

Config Config::with_nested(std::string_view name, std::string_view prefix) const {
  const json* nested = find({name}).second;
  if (nested == nullptr || !nested->is_object()) return *this;
  json merged = *fields_;
  for (const auto& [inner, value] : nested->items())
    merged.emplace(std::string(prefix) + inner, value);
  return {std::move(merged), status_};
}

std::pair<std::string_view, const json*> Config::find(Names names) const {
  for (const std::string_view name : names) {
    const auto found = fields_->find(name);
    if (found != fields_->end() && !found->is_null()) return {name, &*found};
  }
  return {*names.begin(), nullptr};
}

void Config::fail(Error error) const {
  if (status_->ok()) *status_ = std::move(error);
}

void Config::fail_type(std::string_view name, const json& value, const char* wanted) const {
  constexpr std::size_t kMaxShown = 60;
  fail(invalid("the config's {} is {}; make it {}", name,
               printable(value.dump().substr(0, kMaxShown)), wanted));
}

std::optional<bool> Config::flag(std::string_view name) const {
  const json* value = find({name}).second;
  if (value != nullptr && value->is_boolean()) return value->get<bool>();
  if (value != nullptr) fail_type(name, *value, "true or false");
  return std::nullopt;
}

std::string Config::text(Names names) const {
  const auto [name, value] = find(names);
  if (value != nullptr && value->is_string()) return value->get<std::string>();
  if (value != nullptr) fail_type(name, *value, "text");
  return {};
}

std::uint64_t Config::number(Names names) const {
  const auto [name, value] = find(names);
  if (value == nullptr) {
    fail(invalid("the config has no {}; add it, or give a language model's config.json", name));
    return 0;
  }
  const std::uint64_t number = whole_number(*value).value_or(0);
  if (number == 0) fail_type(name, *value, "a whole number from 1 to 4294967296");
  return number;
}

std::uint64_t Config::number(Names names, std::uint64_t otherwise) const {
  const auto [name, value] = find(names);
  if (value == nullptr) return otherwise;
  const std::optional<std::uint64_t> number = whole_number(*value);
  if (!number) fail_type(name, *value, "a whole number from 0 to 4294967296");
  return number.value_or(otherwise);
}

double Config::rough(Names names, double otherwise) const {
  auto [name, value] = find(names);
  if (value == nullptr) return otherwise;
  if (value->is_array() && !value->empty()) value = &value->front();
  // The bound keeps products of these numbers finite.
  const double number = value->is_number() ? value->get<double>() : -1;
  if (number >= 0 && number <= 0x1p32) return number;
  fail_type(name, *value, "a number from 0 to 4294967296");
  return otherwise;
}

std::vector<std::uint64_t> Config::numbers(Names names) const {
  const auto [name, value] = find(names);
  std::vector<std::uint64_t> numbers;
  if (value == nullptr) return numbers;
  for (const json& item : *value) {
    const std::optional<std::uint64_t> number = whole_number(item);
    if (!number || !value->is_array()) fail_type(name, *value, "a list of whole numbers");
    if (!status_->ok()) return {};
    numbers.push_back(number.value_or(0));
  }
  return numbers;
}

std::vector<std::string> Config::texts(Names names) const {
  const auto [name, value] = find(names);
  std::vector<std::string> texts;
  if (value == nullptr) return texts;
  for (const json& item : *value) {
    if (!item.is_string() || !value->is_array()) fail_type(name, *value, "a list of names");
    if (!status_->ok()) return {};
    texts.push_back(item.get<std::string>());
  }
  return texts;
}

}  // namespace tiffin::model

#include "kv/model/config.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "kv/model/families.h"
#include "kv/model/unknown_fields.h"
#include "kv/model/words.h"
#include "tiffin/model.h"
#include "util/errors.h"

namespace tiffin::model {
namespace {

using nlohmann::json;

constexpr std::uint64_t kMaxNumber = std::uint64_t{1} << 20U;
constexpr std::uint64_t kMaxLength = std::uint64_t{1} << 32U;
constexpr std::size_t kMaxShownBytes = 60;

std::optional<std::uint64_t> as_integer(const json& value, std::uint64_t limit) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number < 0 || number > static_cast<double>(limit) || number != std::floor(number))
    return std::nullopt;
  return static_cast<std::uint64_t>(number);
}

// Replaces `fields` with the nested language model's fields, if any. Returns whether it did.
bool descend_to_language_model(json& fields) {
  bool nested = false;
  for (const char* name : {"thinker_config", "text_config", "llm_config", "language_config"}) {
    if (!fields.contains(name) || !fields[name].is_object()) continue;
    json inner = std::move(fields[name]);
    if (inner["dtype"].is_null() && inner["torch_dtype"].is_null()) {
      for (const char* dtype : {"dtype", "torch_dtype"}) inner[dtype] = fields[dtype];
    }
    if (inner["model_type"].is_null() && inner["architectures"].is_null())
      inner["architectures"] = fields["architectures"];
    for (const char* inherited : {"model_type", "quantization_config", "compression_config"}) {
      if (inner[inherited].is_null()) inner[inherited] = std::move(fields[inherited]);
    }
    fields = std::move(inner);
    nested = true;
  }
  return nested;
}

void flatten(json& fields) {
  for (const char* name : {"attn_config", "ffn_config", "linear_attn_config",
                           "sparse_attention_config", "compress_rates", "attention", "ffn"}) {
    if (!fields.contains(name) || !fields[name].is_object()) continue;
    const json nested = std::move(fields[name]);
    fields.erase(name);
    for (const auto& [inner, value] : nested.items())
      fields[fmt::format("{}.{}", name, inner)] = value;
  }
}

// Moves the per-layer settings out of `fields`. They are a list, or an object keyed by layer.
Result<std::map<std::uint64_t, json>> extract_layer_fields(json& fields) {
  std::map<std::uint64_t, json> of_layers;
  for (const char* name : {"block_configs", "per_layer_config"}) {
    if (!fields.contains(name) || fields[name].is_null()) continue;
    const json all = std::exchange(fields[name], true);
    for (const auto& [key, layer_settings] : all.items()) {
      std::uint64_t layer = 0;
      const char* const end = key.data() + key.size();
      if (!layer_settings.is_object() || key.empty() ||
          std::from_chars(key.data(), end, layer).ptr != end || layer >= kv::kMaxLayers) {
        return invalid("the config's {} is not as expected; give an object for each layer's number",
                       name);
      }
      json& merged = of_layers.try_emplace(layer, json::object()).first->second;
      merged.update(layer_settings);
      flatten(merged);
    }
  }
  return of_layers;
}

}  // namespace

struct Config::Shared {
  std::string family;
  json fields;
  std::map<std::uint64_t, json> layer_fields;
  std::set<std::string, std::less<>> queried_fields = {"block_configs", "per_layer_config"};
  Status status = {};
};

Result<Config> Config::create(json fields) {
  const bool nested = descend_to_language_model(fields);
  TIFFIN_LET(family, family_of(fields));
  TIFFIN_LET(layer_fields, extract_layer_fields(fields));
  flatten(fields);
  add_defaults(family, nested, fields);
  return Config(std::make_shared<Shared>(
      Shared{std::move(family), std::move(fields), std::move(layer_fields)}));
}

Config Config::for_layer(std::uint64_t layer) const {
  Config view(shared_);
  const auto found = shared_->layer_fields.find(layer);
  if (found != shared_->layer_fields.end()) view.layer_fields_ = &found->second;
  return view;
}

bool Config::is_family(std::string_view families) const {
  return has_word(families, shared_->family);
}

bool Config::is_generic() const { return shared_->family.empty(); }

const json* Config::lookup(std::string_view name) const {
  for (const json* fields : {layer_fields_, &std::as_const(shared_->fields)}) {
    if (fields == nullptr) continue;
    if (const auto found = fields->find(name); found != fields->end()) return &*found;
  }
  return nullptr;
}

bool Config::mentions(Names names) const {
  return std::ranges::any_of(
      names, [&](std::string_view candidate) { return lookup(candidate) != nullptr; });
}

std::pair<std::string_view, const json*> Config::find(Names names) const {
  ignore(names);
  std::optional<std::string_view> mentioned;
  for (const std::string_view candidate : names) {
    const json* found = lookup(candidate);
    if (found != nullptr && !found->is_null()) return {candidate, found};
    if (found != nullptr && !mentioned) mentioned = candidate;
  }
  return {mentioned.value_or(*names.begin()), nullptr};
}

void Config::ignore(Names names) const {
  for (const std::string_view candidate : names) {
    if (!shared_->queried_fields.contains(candidate)) shared_->queried_fields.emplace(candidate);
  }
}

void Config::fail(const Error& error) const {
  if (ok()) shared_->status = error;
}

void Config::fail_value(Names names, std::string_view wanted) const {
  if (!ok()) return;
  const auto [field, found] = find(names);
  if (found == nullptr) {
    fail(invalid("the config has no {}; add it, or give a language model's config.json", field));
  } else {
    fail(invalid("the config's {} is {}; make it {}", field,
                 printable(found->dump().substr(0, kMaxShownBytes)), wanted));
  }
}

bool Config::ok() const { return shared_->status.ok(); }

Status Config::finish(std::uint64_t layers) const {
  TIFFIN_TRY(shared_->status);
  std::vector<const json*> all{&shared_->fields};
  for (const auto& [layer, layer_settings] : shared_->layer_fields) all.push_back(&layer_settings);
  for (const json* fields : all) {
    for (const auto& [field, found] : fields->items()) {
      if (shared_->queried_fields.contains(field) || !may_shape_cache(field, found, layers))
        continue;
      return invalid(
          "the config's {} may shape the cache, and its meaning for this model is not known; "
          "remove it if it does not, or describe the model's groups by hand",
          printable(field.substr(0, kMaxShownBytes)));
    }
  }
  return {};
}

std::optional<bool> Config::flag(std::string_view name) const {
  const json* found = value({name});
  if (found != nullptr && found->is_boolean()) return found->get<bool>();
  if (found != nullptr) fail_value({name}, "true or false");
  return std::nullopt;
}

std::string Config::text(Names names) const {
  const json* found = value(names);
  if (found != nullptr && found->is_string()) return found->get<std::string>();
  if (found != nullptr) fail_value(names, "text");
  return {};
}

std::uint64_t Config::integer(Names names, std::optional<std::uint64_t> fallback,
                              std::uint64_t limit) const {
  const json* found = value(names);
  const std::uint64_t minimum = fallback ? 0 : 1;
  const auto result = found == nullptr ? fallback : as_integer(*found, limit);
  if (result && *result >= minimum) return *result;
  fail_value(names, fmt::format("a whole number from {} to {}", minimum, limit));
  return fallback.value_or(0);
}

std::uint64_t Config::number(Names names) const { return integer(names, std::nullopt, kMaxNumber); }

std::uint64_t Config::number(Names names, std::uint64_t fallback) const {
  return integer(names, fallback, kMaxNumber);
}

std::uint64_t Config::length(Names names) const { return integer(names, std::nullopt, kMaxLength); }

std::uint64_t Config::length(Names names, std::uint64_t fallback) const {
  return integer(names, fallback, kMaxLength);
}

double Config::approximate_number(Names names, double fallback) const {
  const json* found = value(names);
  if (found == nullptr) return fallback;
  if (found->is_array() && !found->empty()) found = &found->front();
  // The bound keeps products of these numbers finite.
  const double result = found->is_number() ? found->get<double>() : -1;
  if (result >= 0 && result <= static_cast<double>(kMaxLength)) return result;
  fail_value(names, fmt::format("a number from 0 to {}", kMaxLength));
  return fallback;
}

std::vector<std::uint64_t> Config::numbers(Names names) const {
  const json* found = value(names);
  std::vector<std::uint64_t> result;
  if (found == nullptr) return result;
  for (const json& item : *found) {
    const std::optional<std::uint64_t> candidate = as_integer(item, kMaxLength);
    if (!candidate || !found->is_array() || found->size() > 2 * kv::kMaxLayers)
      fail_value(names, "a list of whole numbers, no longer than the model");
    if (!ok()) return {};
    result.push_back(candidate.value_or(0));
  }
  return result;
}

std::vector<std::string> Config::texts(Names names) const {
  const json* found = value(names);
  std::vector<std::string> result;
  if (found == nullptr) return result;
  for (const json& item : *found) {
    if (!item.is_string() || !found->is_array()) fail_value(names, "a list of names");
    if (!ok()) return {};
    result.push_back(item.get<std::string>());
  }
  return result;
}

}  // namespace tiffin::model

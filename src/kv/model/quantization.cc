#include "kv/model/quantization.h"

#include <nlohmann/json.hpp>

#include "util/errors.h"

namespace tiffin::model {
namespace {

using nlohmann::json;

// ModelOpt gives an algorithm's name or a number format; compressed-tensors gives a number format.
std::optional<std::string> dtype_of_scheme(const json& scheme) {
  if (scheme == "FP8" || scheme == "fp8") return "fp8";
  if (scheme == "NVFP4" || scheme == "nvfp4") return "nvfp4";
  if (scheme == json("") || scheme == "none" || scheme == "NONE") return "";
  if (!scheme.is_object() || scheme.value("type", json()) != "float") return std::nullopt;
  const json bits = scheme.value("num_bits", json());
  if (bits == 8) return "fp8";
  if (bits == 4) return "nvfp4";
  return std::nullopt;
}

}  // namespace

std::string quantized_kv_dtype(const Config& config) {
  const Names names{"quantization_config", "compression_config"};
  const json* outer = config.value(names);
  if (config.is_family("deepseek_v4 deepseek_v41")) return "fp8_ds_mla";
  if (outer == nullptr) return {};
  if (!outer->is_object()) config.fail_value(names, "an object");
  const auto inner = outer->find("quantization");
  for (const json* settings : {inner != outer->end() ? &*inner : outer, outer}) {
    for (const char* field : {"kv_cache_scheme", "kv_cache_quant_algo"}) {
      const auto scheme = settings->find(field);
      if (scheme == settings->end() || scheme->is_null()) continue;
      if (const std::optional<std::string> dtype = dtype_of_scheme(*scheme)) return *dtype;
      config.fail(invalid(
          "the {} in the config's {} is {}, which is not known; remove it, and give the KV's dtype",
          field, config.name(names), printable(scheme->dump().substr(0, 60))));
    }
  }
  return {};
}

}  // namespace tiffin::model

// Builds a Model from a Hugging Face config.
#include "tiffin/model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "kv/model/config_file.h"
#include "kv/model/layer_types.h"
#include "kv/model/quantization.h"
#include "kv/model/shapes.h"
#include "kv/model/weights.h"
#include "util/errors.h"

namespace tiffin::kv {
namespace {

using model::Config;

// Marks the layers that reuse an earlier layer's KV, or the tokens that its indexer selected.
void mark_cache_sharing(const Config& config, std::vector<ModelLayer>& layers) {
  const std::uint64_t shared_layers = config.number({"num_kv_shared_layers"}, 0);
  const std::vector<std::string> modes = config.texts({"kv_sharing_modes"});
  const std::vector<std::string> indexers = config.texts({"indexer_types"});
  const std::string pattern = config.text({"index_topk_pattern"});
  const std::uint64_t period = std::max<std::uint64_t>(config.number({"index_topk_freq"}, 1), 1);
  const std::uint64_t leading = config.number({"index_skip_topk_offset"}, 2);
  const auto has_indexer = [&](std::size_t i) {
    if (i < indexers.size()) return indexers[i] != "shared";
    if (i < pattern.size()) return pattern[i] != 'S';
    return i < leading || (i + 1 - leading) % period == 0;
  };
  if (shared_layers >= layers.size())
    config.fail_value({"num_kv_shared_layers"}, "less than the number of layers");
  for (std::size_t i = 0; i < layers.size(); ++i) {
    layers[i].borrows_cache =
        i + shared_layers >= layers.size() || (i < modes.size() && modes[i] == "reuse");
    std::optional<AttentionShape>& attention = layers[i].attention;
    if (attention && !has_indexer(i)) attention->indexer_dim = 0;
  }
}

Status check_is_decoder(const Config& config) {
  if (config.flag("is_encoder_decoder").value_or(false)) {
    return invalid("the model has an encoder; give the config of a decoder-only model");
  }
  const nlohmann::json* bidirectional = config.value({"use_bidirectional_attention"});
  const bool is_bidirectional =
      bidirectional != nullptr && (*bidirectional == true || *bidirectional == "all");
  if (!is_bidirectional && config.flag("is_causal").value_or(true)) return {};
  return invalid(
      "the config's {} lets tokens see later ones, so there is no cache to reuse; give the config "
      "of a causal model",
      is_bidirectional ? "use_bidirectional_attention" : "is_causal");
}

Result<Model> model_of(nlohmann::json fields) {
  TIFFIN_LET(config, Config::create(std::move(fields)));
  TIFFIN_TRY(check_is_decoder(config));
  const model::LayerTypes types = model::layer_types(config);
  Model result{
      .source = types.per_layer ? Model::Source::kConfigWithLayerTypes : Model::Source::kConfig,
      .type = config.text({"model_type"}),
      .dtype = config.text({"dtype", "torch_dtype"}),
      .max_tokens = config.length({"max_position_embeddings", "n_positions", "model_max_length",
                                   "max_seq_len", "seq_length"},
                                  0),
      .layers = {},
      .kv_dtype = model::quantized_kv_dtype(config),
      .layers_per_block = config.is_family("longcat_flash") ? 2U : 1U};
  for (const model::LayerType& type : types.layers) {
    const std::uint64_t number = result.layers.size();
    const Config layer_config = config.for_layer(number);
    ModelLayer layer{.attention = model::attention_shape(layer_config, type, number),
                     .state = model::state_shape(layer_config, type),
                     .compressed = model::compressed_shape(layer_config, type, number)};
    result.active_weights += model::active_weights(layer_config, layer, number);
    result.layers.push_back(std::move(layer));
  }
  mark_cache_sharing(config, result.layers);
  TIFFIN_TRY(config.finish(result.layers.size()));
  return result;
}

Result<nlohmann::json> object_in_file(const std::filesystem::path& path) {
  TIFFIN_LET(text, model::read_text(path));
  return model::parse_object(text);
}

}  // namespace

Result<Model> Model::from_config(std::string_view json) {
  TIFFIN_LET(fields, model::parse_object(json));
  return model_of(std::move(fields));
}

Result<Model> Model::from_file(const std::filesystem::path& path) {
  std::error_code ignored;
  const auto file = std::filesystem::is_directory(path, ignored) ? path / "config.json" : path;
  TIFFIN_LET(fields, object_in_file(file));
  // Older ModelOpt checkpoints keep their quantization settings in a separate file.
  const auto quantization_file = file.parent_path() / "hf_quant_config.json";
  if (file.filename() == "config.json" && fields["quantization_config"].is_null() &&
      std::filesystem::exists(quantization_file, ignored)) {
    const Result<nlohmann::json> quantization = object_in_file(quantization_file);
    if (!quantization.ok())
      return invalid("'{}': {}", printable(quantization_file.native()),
                     quantization.error().message);
    fields["quantization_config"] = *quantization;
  }
  return model_of(std::move(fields));
}

Result<Model> Model::uniform(std::uint64_t layers, std::uint64_t kv_heads, std::uint64_t head_dim) {
  if (layers == 0 || layers > kMaxLayers || kv_heads == 0 || head_dim == 0) {
    return invalid("with no model config, give layers (1 to {}), kv_heads and head_dim",
                   kMaxLayers);
  }
  Model result;
  result.layers.assign(
      layers,
      {AttentionShape{.query_heads = kv_heads, .kv_heads = kv_heads, .head_dim = head_dim}, {}});
  return result;
}

}  // namespace tiffin::kv

// Reads a model's layers from its config.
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

// Some layers use an earlier one's KV, or its indexer's choice of tokens.
void mark_borrowers(const Config& config, std::vector<ModelLayer>& layers) {
  const std::uint64_t last_borrow = config.number({"num_kv_shared_layers"}, 0);
  const std::vector<std::string> modes = config.texts({"kv_sharing_modes"});
  const std::vector<std::string> indexers = config.texts({"indexer_types"});
  const std::string pattern = config.text({"index_topk_pattern"});
  const std::uint64_t period = std::max<std::uint64_t>(config.number({"index_topk_freq"}, 1), 1);
  const std::uint64_t leading = config.number({"index_skip_topk_offset"}, 2);
  const auto has_indexer = [&](std::size_t at) {
    if (at < indexers.size()) return indexers[at] != "shared";
    if (at < pattern.size()) return pattern[at] != 'S';
    return at < leading || (at + 1 - leading) % period == 0;
  };
  if (last_borrow >= layers.size())
    config.fail_value({"num_kv_shared_layers"}, "less than the number of layers");
  for (std::size_t at = 0; at < layers.size(); ++at) {
    layers[at].borrows_cache =
        at + last_borrow >= layers.size() || (at < modes.size() && modes[at] == "reuse");
    std::optional<AttentionShape>& attention = layers[at].attention;
    if (attention && !has_indexer(at)) attention->indexer_dim = 0;
  }
}

Status check_is_decoder(const Config& config) {
  if (config.flag("is_encoder_decoder").value_or(false)) {
    return invalid("the model has an encoder; give the config of a decoder-only model");
  }
  const nlohmann::json* both_ways = config.value({"use_bidirectional_attention"});
  const bool is_bidirectional = both_ways != nullptr && (*both_ways == true || *both_ways == "all");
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
  Model read{
      .source = types.per_layer ? Model::Source::kConfigWithLayerTypes : Model::Source::kConfig,
      .type = config.text({"model_type"}),
      .dtype = config.text({"dtype", "torch_dtype"}),
      .max_tokens = config.length({"max_position_embeddings", "n_positions", "model_max_length",
                                   "max_seq_len", "seq_length"},
                                  0),
      .layers = {},
      .kv_dtype = model::quantized_kv_dtype(config),
      .layers_per_block = config.is("longcat_flash") ? 2U : 1U};
  for (const model::LayerType& type : types.layers) {
    const std::uint64_t number = read.layers.size();
    const Config own = config.for_layer(number);
    ModelLayer layer{.attention = model::attention_shape(own, type, number),
                     .state = model::state_shape(own, type),
                     .compressed = model::compressed_shape(own, type, number)};
    read.active_weights += model::active_weights(own, layer, number);
    read.layers.push_back(std::move(layer));
  }
  mark_borrowers(config, read.layers);
  TIFFIN_TRY(config.finish(read.layers.size()));
  return read;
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
  // Older checkpoints of ModelOpt keep their quantization in a file of its own.
  const auto beside = file.parent_path() / "hf_quant_config.json";
  if (file.filename() == "config.json" && fields["quantization_config"].is_null() &&
      std::filesystem::exists(beside, ignored)) {
    const Result<nlohmann::json> quantization = object_in_file(beside);
    if (!quantization.ok())
      return invalid("'{}': {}", printable(beside.native()), quantization.error().message);
    fields["quantization_config"] = *quantization;
  }
  return model_of(std::move(fields));
}

Result<Model> Model::uniform(std::uint64_t layers, std::uint64_t kv_heads, std::uint64_t head_dim) {
  if (layers == 0 || layers > kMaxLayers || kv_heads == 0 || head_dim == 0) {
    return invalid("with no model config, give layers (1 to {}), kv_heads and head_dim",
                   kMaxLayers);
  }
  Model made;
  made.layers.assign(
      layers,
      {AttentionShape{.query_heads = kv_heads, .kv_heads = kv_heads, .head_dim = head_dim}, {}});
  return made;
}

}  // namespace tiffin::kv

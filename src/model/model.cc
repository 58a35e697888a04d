// Reads the shape of each layer's cache.
#include "tiffin/model.h"

#include <algorithm>

#include "base/errors.h"
#include "model/layer_types.h"
#include "model/weights.h"

namespace tiffin::kv {
namespace {

using model::Config;

std::uint64_t hidden_size(const Config& config) {
  return config.number({"hidden_size", "n_embd", "d_model"});
}

std::uint64_t quotient(std::uint64_t total, std::uint64_t parts) {
  return total / std::max<std::uint64_t>(parts, 1);
}

AttentionShape attention_shape(const Config& config, Attention kind) {
  AttentionShape shape{.kind = kind,
                       .query_heads = config.number({"num_attention_heads", "n_head", "n_heads"})};
  if (kind == Attention::kSliding) shape.window = config.number({"sliding_window"});
  if (kind == Attention::kChunked) shape.window = config.number({"attention_chunk_size"});
  if (config.has({"kv_lora_rank"})) {
    const std::uint64_t rotary = config.number({"qk_rope_head_dim"}, 0);
    shape.latent_dim = config.number({"kv_lora_rank"}) + rotary;
    shape.head_dim =
        (config.number({"qk_nope_head_dim"}) + rotary + config.number({"v_head_dim"})) / 2;
  } else {
    const bool one_head = config.flag("multi_query").value_or(false) &&
                          !config.flag("new_decoder_architecture").value_or(false);
    shape.kv_heads =
        one_head ? 1 : config.number({"num_key_value_heads", "num_kv_heads"}, shape.query_heads);
    shape.head_dim = config.has({"head_dim"}) ? config.number({"head_dim"})
                                              : quotient(hidden_size(config), shape.query_heads);
    if (config.number({"v_head_dim"}, shape.head_dim) != shape.head_dim) {
      config.fail(
          invalid("the model's keys and values differ in width; describe its groups by hand"));
    }
    // These are on some layers only, or keep one key for several tokens.
    if (config.has({"index_head_dim", "indexer_head_dim"})) {
      config.fail(
          invalid("the model has an indexer without MLA, whose cache is not known; "
                  "describe its groups by hand"));
    }
  }
  shape.indexer_dim = config.number({"index_head_dim"}, 0);
  shape.top_tokens = config.number({"index_topk"}, 0);
  return shape;
}

StateShape delta_net_shape(const Config& config) {
  const std::uint64_t key = config.number({"linear_key_head_dim", "linear_head_dim"});
  const std::uint64_t value = config.number({"linear_value_head_dim", "linear_head_dim"});
  return {.conv_kernel = config.number({"linear_conv_kernel_dim", "linear_short_conv_kernel_size"}),
          .heads = config.number({"linear_num_value_heads", "linear_num_heads"}),
          .head_channels = value,
          .groups = config.number({"linear_num_key_heads", "linear_num_heads"}),
          .group_channels = 2 * key,
          .head_state = key * value};
}

StateShape mamba_shape(const Config& config) {
  const std::uint64_t state = config.number({"mamba_d_state", "ssm_state_size", "state_size"});
  StateShape shape{.conv_kernel = config.number({"mamba_d_conv", "conv_kernel"}),
                   .heads = config.number({"mamba_n_heads", "mamba_num_heads", "num_heads"}, 0)};
  std::uint64_t channels = config.number({"mamba_d_ssm"}, 0);
  if (config.has({"mamba_head_dim"})) channels = shape.heads * config.number({"mamba_head_dim"});
  if (channels == 0) channels = config.number({"mamba_expand", "expand"}) * hidden_size(config);
  if (shape.heads == 0) {
    shape.heads = channels;  // The first Mamba has a state for each channel.
  } else {
    shape.groups = config.number({"mamba_n_groups", "n_groups"});
    shape.group_channels = 2 * state;
  }
  shape.head_channels = quotient(channels, shape.heads);
  shape.head_state = shape.head_channels * state;
  return shape;
}

StateShape state_shape(const Config& config) {
  if (config.has({"conv_L_cache"}))
    return {config.number({"conv_L_cache"}), hidden_size(config), 1};
  const bool delta_net = config.has({"linear_key_head_dim", "linear_head_dim"});
  StateShape shape = delta_net ? delta_net_shape(config) : mamba_shape(config);
  const std::string dtype = config.text({"mamba_ssm_cache_dtype", "mamba_ssm_dtype"});
  if (dtype_bytes(dtype) != 0) shape.state_dtype = dtype;
  return shape;
}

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
  for (std::size_t at = 0; at < layers.size(); ++at) {
    layers[at].borrows_cache =
        at + last_borrow >= layers.size() || (at < modes.size() && modes[at] == "reuse");
    std::optional<AttentionShape>& attention = layers[at].attention;
    if (attention && !has_indexer(at)) attention->indexer_dim = 0;
  }
}

}  // namespace

Result<Model> Model::from_config(std::string_view json) {
  TIFFIN_LET(parsed, Config::parse(json));
  const Config config = parsed.with_nested("linear_attn_config", "linear_");
  if (config.flag("is_encoder_decoder").value_or(false)) {
    return invalid("the model has an encoder; give the config of a decoder-only model");
  }
  const model::LayerTypes types = model::layer_types(config);
  Model read{.source = types.per_layer ? Source::kConfigWithLayerTypes : Source::kConfig,
             .type = config.text({"model_type"}),
             .dtype = config.text({"dtype", "torch_dtype"}),
             .max_tokens =
                 config.number({"max_position_embeddings", "n_positions", "model_max_length"}, 0),
             .layers = {}};
  for (const model::LayerType& type : types.layers) {
    const Config own = config.for_layer(read.layers.size());
    ModelLayer layer;
    if (type.attention) layer.attention = attention_shape(own, *type.attention);
    if (type.recurrent) layer.state = state_shape(own);
    read.active_weights += model::active_weights(own, layer, read.layers.size());
    read.layers.push_back(std::move(layer));
  }
  mark_borrowers(config, read.layers);
  TIFFIN_TRY(config.status());
  return read;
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

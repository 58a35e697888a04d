#include "kv/model/weights.h"

#include <algorithm>

#include "kv/model/shapes.h"

namespace tiffin {
namespace model {
namespace {

double to_double(std::uint64_t number) { return static_cast<double>(number); }

double attention_weights(const Config& config, const kv::AttentionShape& shape, double hidden) {
  const double heads = to_double(shape.query_heads);
  if (shape.latent_dim == 0) {
    const double key_value_dim =
        to_double(shape.head_dim + (shape.value_dim != 0 ? shape.value_dim : shape.head_dim));
    return hidden * key_value_dim * (heads + to_double(shape.kv_heads));
  }
  if (config.has({"o_lora_rank"})) {
    const double all_heads = heads * to_double(shape.head_dim);
    return (config.approximate_number({"q_lora_rank"}) * (hidden + all_heads)) +
           (hidden * to_double(shape.latent_dim)) +
           (config.approximate_number({"o_lora_rank"}) *
            (all_heads + (config.approximate_number({"o_groups"}) * hidden)));
  }
  const double nope_dim = config.approximate_number({"qk_nope_head_dim"});
  const double value = config.approximate_number({"v_head_dim"});
  const double queries = heads * (nope_dim + config.approximate_number({"qk_rope_head_dim"}));
  const double rank = config.approximate_number({"q_lora_rank"});
  return (rank > 0 ? rank * (hidden + queries) : hidden * queries) +
         (hidden * to_double(shape.latent_dim)) +
         (config.approximate_number({"kv_lora_rank"}) * heads * (nope_dim + value)) +
         (heads * value * hidden);
}

// Head channels have input, gate and output projections. Group channels have only an input one.
double mixer_weights(const kv::StateShape& shape, double hidden) {
  return hidden * ((3 * to_double(shape.heads) * to_double(shape.head_channels)) +
                   (to_double(shape.groups) * to_double(shape.group_channels)));
}

double mlp_width(const Config& config, std::uint64_t number, double hidden) {
  if (config.flag("ffn.no_op").value_or(false)) return 0;
  const double dense = config.approximate_number(
      {"intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", "ffn_config.ffn_hidden_size"},
      2 * config.approximate_number({"ffn.ffn_mult"}, 4) * hidden / 3);
  const double experts_per_token =
      config.approximate_number({"num_experts_per_tok", "num_experts_per_token", "top_k_experts",
                                 "moe_topk", "moe_top_k", "moe_k", "ffn_config.moe_top_k"});
  if (experts_per_token == 0 ||
      to_double(number) < config.approximate_number({"first_k_dense_replace"}))
    return dense;
  const double expert = config.approximate_number({"moe_intermediate_size"}, dense);
  const double parallel_dense = config.flag("enable_moe_block").value_or(false) ? dense : 0;
  return (experts_per_token * expert) + parallel_dense +
         config.approximate_number(
             {"shared_expert_intermediate_size", "shared_intermediate_size",
              "moe_shared_expert_intermediate_size"},
             expert * config.approximate_number({"n_shared_experts", "num_shared_experts"}));
}

}  // namespace

double active_weights(const Config& config, const kv::ModelLayer& layer, std::uint64_t number) {
  const double hidden =
      layer.attention && !config.has(kHiddenSize)
          ? to_double(layer.attention->query_heads) * to_double(layer.attention->head_dim)
          : to_double(config.number(kHiddenSize));
  double weights = 0;
  if (layer.attention) weights += attention_weights(config, *layer.attention, hidden);
  if (layer.state) weights += mixer_weights(*layer.state, hidden);
  const bool mixer_alone =
      config.is_family("nemotron_h nemotron_h_puzzle mamba mamba2 falcon_mamba");
  if (!mixer_alone || weights == 0) weights += 3 * hidden * mlp_width(config, number, hidden);
  return weights;
}

}  // namespace model

double kv::Model::prefill_flops(std::uint64_t tokens) const {
  const double length = model::to_double(tokens);
  double flops = 2 * active_weights * length;
  for (const ModelLayer& layer : layers) {
    if (!layer.attention) continue;
    const AttentionShape& shape = *layer.attention;
    const std::uint64_t limit = shape.top_tokens != 0 ? shape.top_tokens : shape.window;
    const double window = model::to_double(limit != 0 ? std::min(limit, tokens) : tokens);
    const double pairs = shape.kind == Attention::kChunked
                             ? length * window / 2
                             : (length * window) - (window * window / 2);
    flops += 4 * model::to_double(shape.query_heads) * model::to_double(shape.head_dim) * pairs;
  }
  return flops;
}

}  // namespace tiffin

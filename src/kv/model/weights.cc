// Estimates what a prefill costs.
#include "kv/model/weights.h"

#include <algorithm>

#include "kv/model/shapes.h"

namespace tiffin {
namespace model {
namespace {

double real(std::uint64_t number) { return static_cast<double>(number); }

double attention_weights(const Config& config, const kv::AttentionShape& shape, double hidden) {
  const double heads = real(shape.query_heads);
  if (shape.latent_dim == 0) {
    const double both =
        real(shape.head_dim + (shape.value_dim != 0 ? shape.value_dim : shape.head_dim));
    return hidden * both * (heads + real(shape.kv_heads));
  }
  if (config.has({"o_lora_rank"})) {
    const double all_heads = heads * real(shape.head_dim);
    return (config.rough({"q_lora_rank"}) * (hidden + all_heads)) +
           (hidden * real(shape.latent_dim)) +
           (config.rough({"o_lora_rank"}) * (all_heads + (config.rough({"o_groups"}) * hidden)));
  }
  const double plain = config.rough({"qk_nope_head_dim"});
  const double value = config.rough({"v_head_dim"});
  const double queries = heads * (plain + config.rough({"qk_rope_head_dim"}));
  const double rank = config.rough({"q_lora_rank"});
  return (rank > 0 ? rank * (hidden + queries) : hidden * queries) +
         (hidden * real(shape.latent_dim)) +
         (config.rough({"kv_lora_rank"}) * heads * (plain + value)) + (heads * value * hidden);
}

// In, gate and out for the heads' channels; in alone for the groups'.
double mixer_weights(const kv::StateShape& shape, double hidden) {
  return hidden * ((3 * real(shape.heads) * real(shape.head_channels)) +
                   (real(shape.groups) * real(shape.group_channels)));
}

double mlp_width(const Config& config, std::uint64_t number, double hidden) {
  if (config.flag("ffn.no_op").value_or(false)) return 0;
  const double dense = config.rough(
      {"intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", "ffn_config.ffn_hidden_size"},
      2 * config.rough({"ffn.ffn_mult"}, 4) * hidden / 3);
  const double chosen =
      config.rough({"num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk",
                    "moe_top_k", "moe_k", "ffn_config.moe_top_k"});
  if (chosen == 0 || real(number) < config.rough({"first_k_dense_replace"})) return dense;
  const double expert = config.rough({"moe_intermediate_size"}, dense);
  const double beside = config.flag("enable_moe_block").value_or(false) ? dense : 0;
  return (chosen * expert) + beside +
         config.rough({"shared_expert_intermediate_size", "shared_intermediate_size",
                       "moe_shared_expert_intermediate_size"},
                      expert * config.rough({"n_shared_experts", "num_shared_experts"}));
}

}  // namespace

double active_weights(const Config& config, const kv::ModelLayer& layer, std::uint64_t number) {
  const double hidden = layer.attention && !config.has(kHiddenSize)
                            ? real(layer.attention->query_heads) * real(layer.attention->head_dim)
                            : real(config.number(kHiddenSize));
  double weights = 0;
  if (layer.attention) weights += attention_weights(config, *layer.attention, hidden);
  if (layer.state) weights += mixer_weights(*layer.state, hidden);
  const bool mixer_alone = config.is("nemotron_h nemotron_h_puzzle mamba mamba2 falcon_mamba");
  if (!mixer_alone || weights == 0) weights += 3 * hidden * mlp_width(config, number, hidden);
  return weights;
}

}  // namespace model

double kv::Model::prefill_flops(std::uint64_t tokens) const {
  const double length = model::real(tokens);
  double flops = 2 * active_weights * length;
  for (const ModelLayer& layer : layers) {
    if (!layer.attention) continue;
    const AttentionShape& shape = *layer.attention;
    const std::uint64_t limit = shape.top_tokens != 0 ? shape.top_tokens : shape.window;
    const double reach = model::real(limit != 0 ? std::min(limit, tokens) : tokens);
    const double pairs = shape.kind == Attention::kChunked ? length * reach / 2
                                                           : (length * reach) - (reach * reach / 2);
    flops += 4 * model::real(shape.query_heads) * model::real(shape.head_dim) * pairs;
  }
  return flops;
}

}  // namespace tiffin

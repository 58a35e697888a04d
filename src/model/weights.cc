// Estimates what a prefill costs.
#include "model/weights.h"

#include <algorithm>

namespace tiffin {
namespace model {
namespace {

double real(std::uint64_t number) { return static_cast<double>(number); }

double attention_weights(const Config& config, const kv::AttentionShape& shape, double hidden) {
  const double heads = real(shape.query_heads);
  if (shape.latent_dim == 0)
    return 2 * hidden * real(shape.head_dim) * (heads + real(shape.kv_heads));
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
  const double dense = config.rough({"intermediate_size", "ffn_dim", "n_inner"}, 8 * hidden / 3);
  const double chosen = config.rough({"num_experts_per_tok", "num_experts_per_token"});
  if (chosen == 0 || real(number) < config.rough({"first_k_dense_replace"})) return dense;
  const double expert = config.rough({"moe_intermediate_size"}, dense);
  return (chosen * expert) +
         config.rough({"shared_expert_intermediate_size", "shared_intermediate_size",
                       "moe_shared_expert_intermediate_size"},
                      expert * config.rough({"n_shared_experts", "num_shared_experts"}));
}

}  // namespace

double active_weights(const Config& config, const kv::ModelLayer& layer, std::uint64_t number) {
  const Names names{"hidden_size", "n_embd", "d_model"};
  const double hidden = layer.attention && !config.has(names)
                            ? real(layer.attention->query_heads) * real(layer.attention->head_dim)
                            : real(config.number(names));
  double weights = 0;
  if (layer.attention) weights += attention_weights(config, *layer.attention, hidden);
  if (layer.state) weights += mixer_weights(*layer.state, hidden);
  const std::string type = config.text({"model_type"});
  const bool mixer_alone = type == "nemotron_h" || type.find("mamba") != std::string::npos;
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

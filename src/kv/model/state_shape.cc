// Reads from a config what a recurrent layer caches for each sequence.
#include <algorithm>

#include "kv/model/shapes.h"
#include "util/errors.h"

namespace tiffin::model {
namespace {

using kv::StateShape;

const Names kShortKernel{"conv_L_cache"};
const Names kDeltaKey{"linear_key_head_dim", "linear_attn_config.head_dim", "linear_head_dim"};
const Names kMambaState{"mamba_d_state", "ssm_state_size", "state_size", "mamba_state_dim"};
const Names kMambaKernel{"mamba_d_conv", "conv_kernel", "d_conv"};
const Names kMambaHeads{"mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads"};
const Names kMambaHeadDim{"mamba_head_dim", "mamba_headdim"};
const Names kMambaChannels{"mamba_d_ssm"};
const Names kMambaExpand{"mamba_expand", "expand"};
const Names kMambaGroups{"mamba_n_groups", "n_groups", "mamba_ngroups", "mamba_num_groups"};
const Names kStateDtype{"mamba_ssm_cache_dtype", "mamba_ssm_dtype"};

StateShape delta_net_shape(const Config& config) {
  config.ignore({"linear_attn_config.kda_layers"});  // Implied by full_attn_layers.
  const std::uint64_t key = config.number(kDeltaKey);
  const std::uint64_t value =
      config.number({"linear_value_head_dim", "linear_attn_config.head_dim", "linear_head_dim"});
  return {.conv_kernel = config.number(
              {"linear_conv_kernel_dim", "linear_attn_config.short_conv_kernel_size"}),
          .heads = config.number(
              {"linear_num_value_heads", "linear_attn_config.num_heads", "linear_num_heads"}),
          .head_channels = value,
          .groups = config.number(
              {"linear_num_key_heads", "linear_attn_config.num_heads", "linear_num_heads"}),
          .group_channels = 2 * key,
          .head_state = key * value};
}

StateShape mamba_shape(const Config& config) {
  const std::uint64_t state = config.number(kMambaState);
  StateShape shape{.conv_kernel = config.number(kMambaKernel),
                   .heads = config.number(kMambaHeads, 0)};
  // Falcon Mamba's published `expand` contradicts its width, so intermediate_size takes precedence.
  std::uint64_t channels = config.is_family("mamba falcon_mamba")
                               ? config.number({"intermediate_size"}, 0)
                               : config.number(kMambaChannels, 0);
  if (config.has(kMambaHeadDim)) channels = shape.heads * config.number(kMambaHeadDim);
  if (channels == 0) channels = config.number(kMambaExpand) * config.number(kHiddenSize);
  if (shape.heads == 0) {
    shape.heads = channels;  // Mamba-1 has one state per channel.
  } else {
    shape.groups = config.number(kMambaGroups);
    shape.group_channels = 2 * state;
  }
  shape.head_channels = channels / std::max<std::uint64_t>(shape.heads, 1);
  shape.head_state = shape.head_channels * state;
  return shape;
}

// MiniMax's lightning attention has no convolution.
StateShape lightning_shape(const Config& config) {
  config.ignore({"block_size", "full_attn_alpha_factor", "full_attn_beta_factor",
                 "linear_attn_alpha_factor", "linear_attn_beta_factor"});
  const std::uint64_t heads = config.number(kQueryHeads);
  const std::uint64_t width = head_dim_of(config, heads);
  return {.heads = heads, .head_channels = width, .head_state = width * width};
}

StateShape mixer_shape(const Config& config) {
  if (config.is_family("minimax")) return lightning_shape(config);
  if (config.mentions(kShortKernel))
    return {config.number(kShortKernel), config.number(kHiddenSize), 1};
  if (config.mentions(kDeltaKey)) return delta_net_shape(config);
  if (config.mentions(kMambaState)) return mamba_shape(config);
  config.fail(
      invalid("the config has recurrent layers, but no field that is known to give the size of "
              "their state; describe the model's groups by hand"));
  return {};
}

}  // namespace

std::optional<StateShape> state_shape(const Config& config, const LayerType& type) {
  // Some models of a hybrid family have no recurrent layer, but still have these fields.
  if (config.mentions(kMambaState) || config.mentions(kShortKernel)) {
    for (const Names& names : {kShortKernel, kMambaState, kMambaKernel, kMambaHeads, kMambaHeadDim,
                               kMambaChannels, kMambaExpand, kMambaGroups, kStateDtype}) {
      config.ignore(names);
    }
  }
  if (!type.recurrent) return std::nullopt;
  StateShape shape = mixer_shape(config);
  const std::string dtype = config.text(kStateDtype);
  if (kv::dtype_bytes(dtype) != 0) {
    shape.state_dtype = dtype;
  } else if (!dtype.empty() && dtype != "auto") {
    config.fail_value(kStateDtype, "a dtype such as float32");
  }
  return shape;
}

}  // namespace tiffin::model

// Reads the shape of one layer's cache. Each function takes the result of Config::for_layer(), and
// records errors in it.
#pragma once

#include <optional>

#include "kv/model/config.h"
#include "kv/model/layer_types.h"
#include "tiffin/model.h"

namespace tiffin::model {

inline const Names kHiddenSize{"hidden_size", "n_embd", "d_model", "n_embed", "dim"};
inline const Names kQueryHeads{"num_attention_heads", "n_head", "n_heads"};

// Returns the width of one head's key.
std::uint64_t head_dim_of(const Config& config, std::uint64_t query_heads);

std::optional<kv::AttentionShape> attention_shape(const Config& config, const LayerType& type,
                                                  std::uint64_t layer);

// Returns nullopt if the layer caches no compressed latents, or uses those of an earlier layer.
std::optional<kv::CompressedShape> compressed_shape(const Config& config, const LayerType& type,
                                                    std::uint64_t layer);

std::optional<kv::StateShape> state_shape(const Config& config, const LayerType& type);

}  // namespace tiffin::model

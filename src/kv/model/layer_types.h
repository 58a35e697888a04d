// Determines the type of each layer. Each model family encodes the types in different fields.
#pragma once

#include <vector>

#include "kv/model/config.h"
#include "tiffin/kv.h"

namespace tiffin::model {

struct LayerType {
  std::optional<kv::Attention> attention;
  bool recurrent = false;
  bool indexed = false;     // The config gives this layer a sparse-attention indexer.
  std::uint64_t ratio = 0;  // If nonzero, the layer also caches one latent per `ratio` tokens.
};

struct LayerTypes {
  std::vector<LayerType> layers;
  bool per_layer = true;  // False if the config treats all layers alike.
};

// Errors are recorded in `config`.
LayerTypes layer_types(const Config& config);

}  // namespace tiffin::model

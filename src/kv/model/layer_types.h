// Which kind each layer is. Each family of models has its own way to say so.
#pragma once

#include <vector>

#include "kv/model/config.h"
#include "tiffin/kv.h"

namespace tiffin::model {

struct LayerType {
  std::optional<kv::Attention> attention;
  bool recurrent = false;
  bool indexed = false;     // The config names this layer as one with a sparse-attention indexer.
  std::uint64_t ratio = 0;  // If not 0, it also keeps a compressed latent for so many tokens.
};

struct LayerTypes {
  std::vector<LayerType> layers;
  bool per_layer = true;  // False if the config treats all layers alike.
};

// A failure is left in the config.
LayerTypes layer_types(const Config& config);

}  // namespace tiffin::model

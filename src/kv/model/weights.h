// Estimates a layer's weight count, for Model::prefill_flops().
#pragma once

#include "kv/model/config.h"
#include "tiffin/model.h"

namespace tiffin::model {

// Returns the approximate number of weights that one token uses in this layer.
double active_weights(const Config& config, const kv::ModelLayer& layer, std::uint64_t number);

}  // namespace tiffin::model

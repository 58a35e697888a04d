#pragma once

#include "kv/model/config.h"
#include "tiffin/model.h"

namespace tiffin::model {

// About how many weights a token meets in one layer.
double active_weights(const Config& config, const kv::ModelLayer& layer, std::uint64_t number);

}  // namespace tiffin::model

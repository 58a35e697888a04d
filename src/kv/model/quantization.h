#pragma once

#include <string>

#include "kv/model/config.h"

namespace tiffin::model {

// What vLLM quantizes the KV to when it is given no --kv-cache-dtype; empty if it does not. A
// failure is left in the config.
std::string quantized_kv_dtype(const Config& config);

}  // namespace tiffin::model

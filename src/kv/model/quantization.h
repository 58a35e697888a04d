// Reads from a config whether the checkpoint quantizes its KV cache.
#pragma once

#include <string>

#include "kv/model/config.h"

namespace tiffin::model {

// Returns the dtype to which vLLM quantizes the KV without --kv-cache-dtype, or an empty string if
// it does not quantize. Errors are recorded in `config`.
std::string quantized_kv_dtype(const Config& config);

}  // namespace tiffin::model

// The families of models whose caches are known, and what their configs leave unsaid.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::model {

// By model_type, or else by architectures. Empty if the config has neither.
Result<std::string> family_of(const nlohmann::json& fields);

// Adds what Transformers assumes for the fields that the file leaves out.
void add_defaults(std::string_view family, bool nested, nlohmann::json& fields);

}  // namespace tiffin::model

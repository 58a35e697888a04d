// Lists the supported model families, and the defaults that their config files omit.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::model {

// Returns the family according to model_type, or else architectures. Returns an empty string if the
// config has neither, and fails if the family is unknown.
Result<std::string> family_of(const nlohmann::json& fields);

// Adds the defaults that Transformers uses for fields that the file omits.
void add_defaults(std::string_view family, bool nested, nlohmann::json& fields);

}  // namespace tiffin::model

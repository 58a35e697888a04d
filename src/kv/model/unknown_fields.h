// Guesses whether an unrecognized config field affects the cache, so that an unsupported model is
// rejected instead of being sized wrongly.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace tiffin::model {

// Returns true if the field is enabled and either its name refers to attention, layers or state, or
// it is a per-layer list whose entries differ.
bool may_shape_cache(std::string_view name, const nlohmann::json& value, std::uint64_t layers);

}  // namespace tiffin::model

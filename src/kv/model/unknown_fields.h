// Judges the fields of a config that the planner has no use for.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace tiffin::model {

// True if the field is switched on, and either its name speaks of attention, layers or state, or it
// is a list that tells the model's layers apart.
bool may_shape_cache(std::string_view name, const nlohmann::json& value, std::uint64_t layers);

}  // namespace tiffin::model

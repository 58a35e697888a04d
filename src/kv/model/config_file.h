// A config's text, and the JSON object in it.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::model {

// At most one byte more than kv::kMaxConfigBytes, so that an oversized file is known as such.
Result<std::string> read_text(const std::filesystem::path& path);

Result<nlohmann::json> parse_object(std::string_view given);

}  // namespace tiffin::model

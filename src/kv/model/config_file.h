// Reads a config file and parses its JSON object.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::model {

// Reads up to kv::kMaxConfigBytes + 1 bytes, so that parse_object() detects an oversized file.
Result<std::string> read_text(const std::filesystem::path& path);

Result<nlohmann::json> parse_object(std::string_view contents);

}  // namespace tiffin::model

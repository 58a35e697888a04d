// Implements `tiffin check`: verifies every value on a drive that no node is using, read-only.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "storage/disk/format.h"
#include "tiffin/result.h"

namespace tiffin::disk {

struct CheckReport {
  std::uint64_t objects = 0;
  std::uint64_t hidden_objects = 0;
  std::uint64_t bytes = 0;
  std::uint64_t compressed_objects = 0;
  std::uint64_t saved_bytes = 0;  // By compression.
  std::uint64_t corrupt_records = 0;
  std::uint64_t corrupt_values = 0;  // Includes unreadable values.
  std::optional<Header> header;
  std::string refusal_reason;  // Why a node would refuse to start on the folder, or empty.
};

struct CheckListener {
  std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)> on_progress;
  std::function<void(std::string_view key)> on_corrupt_value;
};

Result<CheckReport> check(const std::string& folder, const CheckListener& listener);

}  // namespace tiffin::disk

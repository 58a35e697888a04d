// Mooncake's ReplicateConfig.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tiffin/client.h"

namespace tiffin::mooncake {

enum class SoftPinAction : std::uint8_t { kPreserve, kEnable, kDisable };

enum class DataType : std::uint8_t {
  kUnknown,
  kKvCache,
  kTensor,
  kWeight,
  kSample,
  kActivation,
  kGradient,
  kOptimizerState,
  kMetadata,
  kGeneral,
};

// What the master's flags say of soft pins.
struct SoftPinLimits {
  std::chrono::milliseconds usual = kDefaultSoftPinTtl;
  std::chrono::milliseconds longest = std::chrono::hours(24);
};

struct Config {
  // For a put of so many keys. Logs the settings that it does not honour.
  Result<PutOptions> to_options(std::size_t keys, const SoftPinLimits& limits) const;
  std::span<const std::string> preferred() const {
    return preferred_segment.empty() ? std::span(preferred_segments)
                                     : std::span(&preferred_segment, 1);
  }

  std::uint64_t replica_num = 1;
  std::uint64_t nof_replica_num = 0;
  std::uint64_t dfs_replica_num = 0;
  SoftPinAction soft_pin_action = SoftPinAction::kPreserve;
  std::optional<std::uint64_t> soft_pin_ttl_ms;
  bool with_hard_pin = false;
  bool prefer_alloc_in_same_node = false;
  std::string preferred_segment;
  std::vector<std::string> preferred_segments;
  std::vector<std::string> preferred_nof_segments;
  std::optional<std::vector<std::string>> group_ids;
  DataType data_type = DataType::kUnknown;
};

}  // namespace tiffin::mooncake

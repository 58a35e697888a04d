// Defines Mooncake's ReplicateConfig, and converts it to Tiffin's PutOptions.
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

// The TTLs of soft pins, from the master's flags.
struct SoftPinLimits {
  std::chrono::milliseconds default_ttl = kDefaultSoftPinTtl;
  std::chrono::milliseconds max_ttl = std::chrono::hours(24);
};

struct Config {
  // `key_count` is the size of the batch. Logs the settings that have no effect.
  Result<PutOptions> to_options(std::size_t key_count, const SoftPinLimits& limits) const;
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

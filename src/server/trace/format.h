// Request traces: one JSON object a line. docs/eviction.md describes the fields.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tiffin/result.h"

namespace tiffin::trace {

inline constexpr std::size_t kMaxLineBytes = std::size_t{32} << 20U;
inline constexpr std::size_t kMaxRequestBlocks = std::size_t{1} << 20U;
inline constexpr std::uint64_t kMaxRequestTokens = std::uint64_t{1} << 32U;
inline constexpr std::uint64_t kMaxBlockTokens = std::uint64_t{1} << 20U;
inline constexpr std::uint64_t kMaxBlockBytes = std::uint64_t{1} << 40U;

struct Request {
  bool operator==(const Request&) const = default;

  // Equal where the block is equal. They may or may not depend on the blocks before.
  std::vector<std::uint64_t> blocks;
  // Without it, every block is whole.
  std::optional<std::uint64_t> input_tokens;
  std::optional<std::uint64_t> block_bytes;
};

// A line of a trace: a request, and what it says of how to read that.
struct Record {
  Request request;
  std::optional<double> time = std::nullopt;  // In any unit. Only the order counts.
  std::optional<std::uint64_t> block_tokens = std::nullopt;
  std::optional<bool> has_local_ids = std::nullopt;  // They mean nothing outside the session.
  std::string session = {};
  std::string model = {};
};

Result<Record> parse_record(std::string_view line);
Result<Request> parse_request(std::string_view line);
// With its newline.
std::string format_request(const Request& request, std::int64_t unix_ms);

}  // namespace tiffin::trace

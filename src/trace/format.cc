#include "trace/format.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/errors.h"

namespace tiffin::trace {
namespace {

using nlohmann::json;

Result<std::optional<std::uint64_t>> count_in(const json& record, const char* field,
                                              std::uint64_t least, std::uint64_t most) {
  const auto found = record.find(field);
  if (found == record.end() || found->is_null()) return std::optional<std::uint64_t>();
  // Data frames write whole numbers as 512.0.
  const double number = found->is_number() ? found->get<double>() : -1;
  if (number < static_cast<double>(least) || number > static_cast<double>(most) ||
      number != std::floor(number)) {
    return invalid("\"{}\" is not a whole number from {} to {}", field, least, most);
  }
  return std::optional(static_cast<std::uint64_t>(number));
}

}  // namespace

Result<Request> parse_request(std::string_view line) {
  if (line.size() > kMaxLineBytes) return invalid("it is longer than {} bytes", kMaxLineBytes);
  // The parser would take it for the end of the line.
  if (line.find('\0') != std::string_view::npos) return invalid("it holds a zero byte");
  const json record = json::parse(line, nullptr, false);
  if (!record.is_object()) return invalid("it is not one JSON object");
  const auto ids = record.find("hash_ids");
  if (ids == record.end() || !ids->is_array()) return invalid("it has no list \"hash_ids\"");
  if (ids->size() > kMaxRequestBlocks)
    return invalid("\"hash_ids\" has more than {} ids", kMaxRequestBlocks);
  Request request;
  for (const json& id : *ids) {
    if (!id.is_number_integer())
      return invalid("id {} of \"hash_ids\" is not a 64-bit integer", request.blocks.size() + 1);
    request.blocks.push_back(id.get<std::uint64_t>());
  }
  TIFFIN_LET(tokens, count_in(record, "input_length", 0, kMaxRequestTokens));
  TIFFIN_LET(bytes, count_in(record, "block_bytes", 1, kMaxBlockBytes));
  request.input_tokens = tokens;
  request.block_bytes = bytes;
  return request;
}

std::string format_request(const Request& request, std::int64_t unix_ms) {
  std::string line = fmt::format("{{\"timestamp\": {}", unix_ms);
  if (request.input_tokens) line += fmt::format(", \"input_length\": {}", *request.input_tokens);
  if (request.block_bytes) line += fmt::format(", \"block_bytes\": {}", *request.block_bytes);
  return line + fmt::format(", \"hash_ids\": [{}]}}\n", fmt::join(request.blocks, ", "));
}

}  // namespace tiffin::trace

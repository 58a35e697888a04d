#include "server/trace/format.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <ctime>
#include <nlohmann/json.hpp>

#include "util/errors.h"

namespace tiffin::trace {
namespace {

using nlohmann::json;

using Fields = std::initializer_list<const char*>;

constexpr const char* kExample =
    R"(write each request on a line in UTF-8, as {"input_length": 600, "hash_ids": [7, 8]})";

// Returns the first of `names` that the record has, with its value. Null counts as absent.
std::pair<const char*, const json*> find_field(const json& record, Fields names) {
  for (const char* name : names) {
    const auto found = record.find(name);
    if (found != record.end() && !found->is_null()) return {name, &*found};
  }
  return {*names.begin(), nullptr};
}

// Some traces put their numbers in quotes.
std::optional<double> number_of(const json& value) {
  if (value.is_number()) return value.get<double>();
  if (!value.is_string()) return std::nullopt;
  const auto& text = value.get_ref<const std::string&>();
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(number))
    return std::nullopt;
  return number;
}

Result<std::optional<std::uint64_t>> parse_count(const json& record, Fields names,
                                                 std::uint64_t least, std::uint64_t most) {
  const auto [field, found] = find_field(record, names);
  if (found == nullptr) return std::optional<std::uint64_t>();
  // Data-frame libraries write whole numbers as 512.0.
  const double number = number_of(*found).value_or(-1);
  if (number < static_cast<double>(least) || number > static_cast<double>(most) ||
      number != std::floor(number)) {
    return invalid("\"{}\" is not a whole number from {} to {}; {}", field, least, most, kExample);
  }
  return std::optional(static_cast<std::uint64_t>(number));
}

// Parses a date such as "2025-03-01T12:00:00.25+01:00". The fraction and the zone are optional.
std::optional<double> seconds_of_date(const std::string& text) {
  std::tm parts{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (rest == nullptr) rest = ::strptime(text.c_str(), "%Y-%m-%d %H:%M:%S", &parts);
  if (rest == nullptr) return std::nullopt;
  double fraction = 0;
  if (*rest == '.')
    rest = std::from_chars(rest, text.data() + text.size(), fraction, std::chars_format::fixed).ptr;
  if (*rest != '\0') rest = ::strptime(rest, "%z", &parts);
  if (rest == nullptr || *rest != '\0') return std::nullopt;
  const long offset = parts.tm_gmtoff;
  return static_cast<double>(::timegm(&parts) - offset) + fraction;
}

Result<std::optional<double>> parse_time(const json& record) {
  const auto [field, found] = find_field(record, {"timestamp", "created_time"});
  if (found == nullptr) {
    if (find_field(record, {"delay", "delay_ms"}).second == nullptr) return std::optional<double>();
    return invalid(
        R"(it has a delay and no "timestamp", so its place among other sessions' requests is not )"
        "known; give each request a timestamp, or remove the delays to replay in the file's order");
  }
  std::optional<double> time = number_of(*found);
  if (!time && found->is_string()) time = seconds_of_date(found->get<std::string>());
  if (time) return time;
  return invalid("\"{}\" is not a time; give a number, or a date as 2025-03-01T12:00:00Z", field);
}

// From 2^53 on, different ids may have been rounded to one number.
bool is_exact_integer(double number) {
  return std::abs(number) < 0x1p53 && number == std::floor(number);
}

Result<json> parse_object(std::string_view line) {
  // The JSON parser would treat a zero byte as the end of the line.
  if (line.find('\0') != std::string_view::npos)
    return invalid("it holds a zero byte; decompress the file if need be, and {}", kExample);
  try {
    json parsed = json::parse(line);
    if (parsed.is_object()) return Result<json>(std::move(parsed));
    return invalid("it is not one JSON object; {}", kExample);
  } catch (const json::parse_error& error) {
    constexpr std::size_t kShownBytes = 20;
    const std::size_t at = std::min(error.byte > 0 ? error.byte - 1 : 0, line.size());
    return invalid("it is not valid JSON from byte {} ('{}'); {}", at + 1,
                   printable(line.substr(at, kShownBytes)), kExample);
  } catch (const json::out_of_range&) {
    return invalid("it holds a number that is too large; {}", kExample);
  }
}

Result<std::vector<std::uint64_t>> parse_ids(const json& record) {
  const json* ids = find_field(record, {"hash_ids"}).second;
  if (ids == nullptr && record.contains("requests")) {
    return invalid(
        R"(it holds the "requests" of a whole session; write each on a line of its own, with its )"
        R"("session", "block_size", "hash_id_scope" and a "timestamp" on a clock that all share)");
  }
  if (ids != nullptr && ids->is_object()) {
    return invalid(
        R"("hash_ids" names parts of any length, not blocks; cut each prompt into blocks of one )"
        "size, and list an id for each");
  }
  if (ids == nullptr || !ids->is_array())
    return invalid("it has no list \"hash_ids\"; {}", kExample);
  if (ids->size() > kMaxRequestBlocks)
    return invalid("\"hash_ids\" has more than {} ids; use larger blocks", kMaxRequestBlocks);
  std::vector<std::uint64_t> read;
  for (const json& id : *ids) {
    if (id.is_string()) {
      read.push_back(std::hash<std::string>()(id.get_ref<const std::string&>()));
    } else if (id.is_number_integer()) {
      read.push_back(id.get<std::uint64_t>());
    } else if (id.is_number() && is_exact_integer(id.get<double>())) {
      read.push_back(static_cast<std::uint64_t>(id.get<std::int64_t>()));
    } else {
      return invalid("id {} of \"hash_ids\" is neither text nor a 64-bit integer; {}",
                     read.size() + 1, kExample);
    }
  }
  return read;
}

Result<std::optional<std::uint64_t>> parse_input_tokens(const json& record) {
  TIFFIN_LET(tokens, parse_count(record, {"input_length", "input_tokens", "prompt_tokens", "in"}, 0,
                                 kMaxRequestTokens));
  if (tokens) return tokens;
  // Ignoring a length that has another name would count every partial block as full.
  for (const auto& [field, value] : record.items()) {
    std::string lower = field;
    for (char& character : lower)
      character = static_cast<char>(std::tolower(static_cast<unsigned char>(character)));
    const auto has = [&](std::string_view part) { return lower.find(part) != std::string::npos; };
    const bool is_length = has("len") || has("token") || has("size");
    if (value.is_number() && (lower == "isl" || (is_length && (has("input") || has("prompt"))))) {
      return invalid(R"(it has "{}" and no "input_length"; rename it if it counts the prompt's )"
                     "tokens, or else remove it",
                     printable(field.substr(0, 60)));
    }
  }
  return tokens;
}

std::string parse_name(const json& record, Fields names) {
  const json* found = find_field(record, names).second;
  if (found == nullptr || found->is_structured()) return {};
  return found->is_string() ? found->get<std::string>() : found->dump();
}

}  // namespace

Result<TraceRecord> parse_record(std::string_view line) {
  if (line.size() > kMaxLineBytes)
    return invalid("it is longer than {} bytes; {}", kMaxLineBytes, kExample);
  TIFFIN_LET(fields, parse_object(line));
  TIFFIN_LET(ids, parse_ids(fields));
  TIFFIN_LET(tokens, parse_input_tokens(fields));
  TIFFIN_LET(bytes, parse_count(fields, {"block_bytes"}, 1, kMaxBlockBytes));
  TIFFIN_LET(block_tokens, parse_count(fields, {"block_size", "block_tokens"}, 1, kMaxBlockTokens));
  TIFFIN_LET(time, parse_time(fields));
  TraceRecord record{.request = {std::move(ids), tokens, bytes},
                     .time = time,
                     .block_tokens = block_tokens,
                     .session = parse_name(fields, {"session", "session_id", "conversation_id"}),
                     .model = parse_name(fields, {"model"})};
  const std::string scope = parse_name(fields, {"hash_id_scope"});
  if (scope.empty()) return record;
  if (scope != "local" && scope != "global")
    return invalid(R"("hash_id_scope" is not known; make it "local" or "global")");
  record.has_local_ids = scope == "local";
  return record;
}

std::string format_request(const Request& request, std::int64_t unix_ms) {
  std::string line = fmt::format("{{\"timestamp\": {}", unix_ms);
  if (request.input_tokens) line += fmt::format(", \"input_length\": {}", *request.input_tokens);
  if (request.block_bytes) line += fmt::format(", \"block_bytes\": {}", *request.block_bytes);
  return line + fmt::format(", \"hash_ids\": [{}]}}\n", fmt::join(request.blocks, ", "));
}

}  // namespace tiffin::trace

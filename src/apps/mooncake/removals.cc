#include <algorithm>
#include <regex>

#include "apps/mooncake/store.h"

namespace tiffin::mooncake {
namespace {

// Matching recurses, by the lengths of the pattern and the key.
constexpr std::size_t kMaxPatternBytes = 1024;

Result<std::regex> compile(const std::string& pattern) {
  if (pattern.size() > kMaxPatternBytes)
    return invalid("the pattern has over {} bytes; shorten it", kMaxPatternBytes);
  try {
    return std::regex(pattern, std::regex::ECMAScript | std::regex::nosubs);
  } catch (const std::regex_error& error) {
    return invalid("'{}' is no ECMAScript pattern: {}", printable(pattern), error.what());
  }
}

}  // namespace

Codes Store::remove(Keys keys, bool force) {
  Codes codes(keys.size(), kNotFound);
  const Result<bool> ran = through_any([&](const Client& client) -> Status {
    TIFFIN_LET(removed, client.remove_many(keys, force));
    for (std::size_t row = 0; row < keys.size(); ++row) {
      if (removed[row].ok() && *removed[row]) codes[row] = 0;
      if (!removed[row].ok() && removed[row].error().code == Code::kLeased) codes[row] = kHasLease;
    }
    return {};
  });
  if (!ran.ok()) return Codes(keys.size(), code_of(ran.error()));
  if (*ran) return codes;
  // With no node to note the removal, a disk would bring the keys back.
  const auto pool = segments().current();
  if (pool.ok() && !(*pool)->has_absent_disk) return codes;
  const Error error{Code::kUnavailable,
                    "a disk that may have the key is away, and no client lends memory; start one"};
  return Codes(keys.size(), code_of(error));
}

std::int64_t Store::remove_matching(const std::string& pattern, bool force) {
  const Result<std::regex> regex = compile(pattern);
  if (!regex.ok()) return code_of(regex.error());
  // Twice, since a disk may return or leave while the keys are listed and removed.
  const auto warn = [&] {
    const Status warned = segments().warn_absent_disks(pattern.empty());
    return warned.ok() ? 0 : code_of(warned.error());
  };
  if (const std::int64_t code = warn(); code < 0) return code;
  std::vector<ObjectInfo> objects;
  const Result<bool> listed = through_any([&](const Client& client) -> Status {
    TIFFIN_LET(all, client.list("", SIZE_MAX, {.timeout = std::chrono::minutes(5)}));
    objects = std::move(all);
    return {};
  });
  if (!listed.ok()) return code_of(listed.error());

  constexpr std::size_t kKeysPerCall = 16384;
  std::int64_t count = 0;
  for (auto next = objects.begin(); next != objects.end();) {
    std::vector<std::string_view> keys;
    for (; next != objects.end() && keys.size() < kKeysPerCall; ++next) {
      if (pattern.empty() || std::regex_search(next->key, *regex)) keys.emplace_back(next->key);
    }
    for (const std::int64_t code : remove(keys, force)) {
      if (code != 0 && code != kNotFound && code != kHasLease) return code;
      count += code == 0 ? 1 : 0;
    }
  }
  const std::int64_t code = warn();
  return code < 0 ? code : count;
}

std::vector<bool> Store::clear(Keys keys, std::string_view segment) {
  std::vector<bool> cleared(keys.size());
  Rows rows = all_rows(keys.size());
  std::erase_if(rows, [&](std::size_t row) { return !written_.contains(keys[row]); });
  if (!segment.empty()) {
    const auto pool = segments().fresh();
    const Batch<std::vector<CopyInfo>> found = pool.ok() ? locate(keys) : pool.error();
    if (!found.ok()) return code_of(found.error()), cleared;
    const auto is_there = [&](const CopyInfo& copy) {
      return std::ranges::any_of((*pool)->segments, [&](const auto& each) {
        return each->member().address == copy.node && each->member().label == segment;
      });
    };
    std::erase_if(rows,
                  [&](std::size_t row) { return !std::ranges::all_of(*(*found)[row], is_there); });
  }
  const Codes codes = remove(pick(keys, rows), false);
  for (std::size_t at = 0; at < rows.size(); ++at) cleared[rows[at]] = codes[at] == 0;
  return cleared;
}

}  // namespace tiffin::mooncake

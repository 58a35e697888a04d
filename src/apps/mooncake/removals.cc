// Implements Store's removals.
#include <algorithm>
#include <regex>

#include "apps/mooncake/store.h"

namespace tiffin::mooncake {
namespace {

// std::regex recurses to a depth that grows with the lengths of the pattern and the key.
constexpr std::size_t kMaxPatternBytes = 1024;

Result<std::regex> compile(const std::string& pattern) {
  if (pattern.size() > kMaxPatternBytes)
    return invalid("the pattern has over {} bytes; shorten it", kMaxPatternBytes);
  try {
    return std::regex(pattern, std::regex::ECMAScript | std::regex::nosubs);
  } catch (const std::regex_error& error) {
    return invalid("'{}' is not an ECMAScript pattern: {}", printable(pattern), error.what());
  }
}

}  // namespace

Codes Store::remove(Keys keys, bool force) {
  Codes codes(keys.size(), kNotFound);
  const Result<bool> reached_node = call_any_node([&](const Client& client) -> Status {
    TIFFIN_LET(removed, client.remove_many(keys, force));
    for (std::size_t index = 0; index < keys.size(); ++index) {
      if (removed[index].ok() && *removed[index]) codes[index] = 0;
      if (!removed[index].ok() && removed[index].error().code == Code::kLeased)
        codes[index] = kHasLease;
    }
    return {};
  });
  if (!reached_node.ok()) return Codes(keys.size(), report_error(reached_node.error()));
  if (*reached_node) return codes;
  // No node is running to record the removal, so an offline disk would bring the keys back.
  const auto view = segments().current();
  if (view.ok() && !(*view)->has_offline_disk) return codes;
  const Error error{
      Code::kUnavailable,
      "a disk that may have the key is offline, and no client has a segment; start one"};
  return Codes(keys.size(), report_error(error));
}

std::int64_t Store::remove_matching(const std::string& pattern, bool force) {
  const Result<std::regex> regex = compile(pattern);
  if (!regex.ok()) return report_error(regex.error());
  // This runs before and after the removal, since a disk may go offline or return meanwhile.
  const auto invalidate_offline = [&] {
    const Status invalidated = segments().invalidate_offline_disks(pattern.empty());
    return invalidated.ok() ? 0 : report_error(invalidated.error());
  };
  if (const std::int64_t code = invalidate_offline(); code < 0) return code;
  std::vector<ObjectInfo> objects;
  const Result<bool> listed = call_any_node([&](const Client& client) -> Status {
    TIFFIN_LET(all, client.list("", SIZE_MAX, {.timeout = std::chrono::minutes(5)}));
    objects = std::move(all);
    return {};
  });
  if (!listed.ok()) return report_error(listed.error());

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
  const std::int64_t code = invalidate_offline();
  return code < 0 ? code : count;
}

std::vector<bool> Store::clear(Keys keys, std::string_view segment) {
  std::vector<bool> cleared(keys.size());
  Indices indices = all_indices(keys.size());
  std::erase_if(indices, [&](std::size_t index) { return !recent_writes_.contains(keys[index]); });
  if (!segment.empty()) {
    const auto view = segments().refresh_if_reachable();
    const Batch<std::vector<CopyInfo>> found = view.ok() ? locate(keys) : view.error();
    if (!found.ok()) return report_error(found.error()), cleared;
    const auto is_on_segment = [&](const CopyInfo& copy) {
      return std::ranges::any_of((*view)->segments, [&](const auto& candidate) {
        return candidate->member().address == copy.node && candidate->member().label == segment;
      });
    };
    std::erase_if(indices, [&](std::size_t index) {
      return !std::ranges::all_of(*(*found)[index], is_on_segment);
    });
  }
  const Codes codes = remove(select_items(keys, indices), false);
  for (std::size_t i = 0; i < indices.size(); ++i) cleared[indices[i]] = codes[i] == 0;
  return cleared;
}

}  // namespace tiffin::mooncake

#include "apps/mooncake/ranges.h"

#include <algorithm>

namespace tiffin::mooncake {

Codes read_ranges(Store& store, std::span<const Range> ranges) {
  // This is below the limit on a client's reader references to one value.
  constexpr std::size_t kRangesPerCall = 16384;
  // A key's ranges are adjacent, so this looks up each key once.
  std::vector<std::string_view> keys = keys_of(ranges);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());
  const Codes sizes = store.sizes(keys);

  Codes codes(ranges.size());
  Indices indices;
  std::vector<GetItem> items;
  const auto read = [&] {
    const Codes lengths = store.get(items, MemoryLocation::kAnywhere);
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const bool is_short = lengths[i] >= 0 && lengths[i] < codes[indices[i]];
      codes[indices[i]] = is_short ? kInvalid : lengths[i];
    }
    indices.clear();
    items.clear();
  };
  for (std::size_t index = 0, key = 0; index < ranges.size(); ++index) {
    const Range& range = ranges[index];
    if (range.key != keys[key]) ++key;
    const auto size = static_cast<std::uint64_t>(sizes[key]);
    if (sizes[key] < 0) {
      codes[index] = sizes[key];
    } else if (range.offset > size || range.target.size() > size - range.offset) {
      codes[index] = report_error(invalid("a range passes the end of '{}', which has {} bytes",
                                          printable(range.key), size));
    } else if (range.target.size() > 0) {
      codes[index] = static_cast<std::int64_t>(range.target.size());
      indices.push_back(index);
      items.push_back({range.key, {&range.target, 1}, range.offset});
      if (indices.size() == kRangesPerCall) read();
    }
  }
  read();
  return codes;
}

Codes Sessions::start(Store& store, Keys keys) {
  const Time now = Clock::now();
  Codes codes = store.sizes(keys);
  const std::scoped_lock lock(mutex_);
  if (expiries_.size() + keys.size() > kMaxKeys)
    std::erase_if(expiries_, [&](const auto& session) { return session.second <= now; });
  for (std::size_t index = 0; index < keys.size(); ++index) {
    if (codes[index] < 0) continue;
    codes[index] =
        expiries_.size() < kMaxKeys
            ? 0
            : report_error(invalid("{} keys have sessions, the limit; end some", kMaxKeys));
    if (codes[index] == 0)
      expiries_[std::string(keys[index])] = now + store.settings().node.lookup_lease;
  }
  return codes;
}

void Sessions::end(Keys keys) {
  const std::scoped_lock lock(mutex_);
  for (const std::string_view key : keys) expiries_.erase(std::string(key));
}

std::int64_t Sessions::check(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  const auto session = expiries_.find(key);
  if (session == expiries_.end()) {
    return report_error(
        invalid("'{}' has no session; call batch_get_session_start first", printable(key)));
  }
  if (session->second > Clock::now()) return 0;
  expiries_.erase(session);
  return kLeaseExpired;
}

}  // namespace tiffin::mooncake

#include "apps/mooncake/ranges.h"

#include <algorithm>

namespace tiffin::mooncake {

Codes read_ranges(Store& store, std::span<const Range> ranges) {
  // Below the number of times that a client may hold one value.
  constexpr std::size_t kRangesPerCall = 16384;
  // A key's ranges come one after another.
  std::vector<std::string_view> keys = keys_of(ranges);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());
  const Codes sizes = store.sizes(keys);

  Codes codes(ranges.size());
  Rows rows;
  std::vector<GetItem> items;
  const auto read = [&] {
    const Codes lengths = store.get(items, Memory::kAnywhere);
    for (std::size_t at = 0; at < rows.size(); ++at) {
      const bool is_short = lengths[at] >= 0 && lengths[at] < codes[rows[at]];
      codes[rows[at]] = is_short ? kInvalid : lengths[at];
    }
    rows.clear();
    items.clear();
  };
  for (std::size_t row = 0, key = 0; row < ranges.size(); ++row) {
    const Range& range = ranges[row];
    if (range.key != keys[key]) ++key;
    const auto size = static_cast<std::uint64_t>(sizes[key]);
    if (sizes[key] < 0) {
      codes[row] = sizes[key];
    } else if (range.offset > size || range.target.size() > size - range.offset) {
      codes[row] = code_of(invalid("a range passes the end of '{}', which has {} bytes",
                                   printable(range.key), size));
    } else if (range.target.size() > 0) {
      codes[row] = static_cast<std::int64_t>(range.target.size());
      rows.push_back(row);
      items.push_back({range.key, {&range.target, 1}, range.offset});
      if (rows.size() == kRangesPerCall) read();
    }
  }
  read();
  return codes;
}

Codes Sessions::start(Store& store, Keys keys) {
  const Time now = Clock::now();
  Codes codes = store.sizes(keys);
  const std::scoped_lock lock(mutex_);
  if (ends_.size() + keys.size() > kMaxKeys)
    std::erase_if(ends_, [&](const auto& session) { return session.second <= now; });
  for (std::size_t row = 0; row < keys.size(); ++row) {
    if (codes[row] < 0) continue;
    codes[row] = ends_.size() < kMaxKeys
                     ? 0
                     : code_of(invalid("{} keys have sessions, the limit; end some", kMaxKeys));
    if (codes[row] == 0) ends_[std::string(keys[row])] = now + store.settings().node.lookup_lease;
  }
  return codes;
}

void Sessions::end(Keys keys) {
  const std::scoped_lock lock(mutex_);
  for (const std::string_view key : keys) ends_.erase(std::string(key));
}

std::int64_t Sessions::check(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  const auto session = ends_.find(key);
  if (session == ends_.end()) {
    return code_of(
        invalid("'{}' has no session; call batch_get_session_start first", printable(key)));
  }
  if (session->second > Clock::now()) return 0;
  ends_.erase(session);
  return kLeaseExpired;
}

}  // namespace tiffin::mooncake

// Reads byte ranges of values, and tracks the sessions that Mooncake requires for one such call.
#pragma once

#include <unordered_map>

#include "apps/mooncake/store.h"

namespace tiffin::mooncake {

struct Range {
  std::string_view key;
  std::uint64_t offset = 0;
  Target target;
};

// Returns each range's size or error code. A range that passes the end of its value writes nothing.
Codes read_ranges(Store& store, std::span<const Range> ranges);

// A session lets a key's ranges be read, until the lease from its lookup expires. Thread-safe.
class Sessions {
 public:
  static constexpr std::size_t kMaxKeys = kMaxBatchKeys;

  Codes start(Store& store, Keys keys);
  void end(Keys keys);
  // Returns 0 if the key has a live session, and otherwise an error code.
  std::int64_t check(const std::string& key);

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, Time> expiries_;
};

}  // namespace tiffin::mooncake

// Reads of parts of values, and the sessions that one kind of them needs.
#pragma once

#include <unordered_map>

#include "apps/mooncake/store.h"

namespace tiffin::mooncake {

struct Range {
  std::string_view key;
  std::uint64_t offset = 0;
  Target target;
};

// Each range's size, or a code. One that would pass the end of its value writes nothing.
Codes read_ranges(Store& store, std::span<const Range> ranges);

// The keys that were located for ranged reads, until their leases end. For any thread.
class Sessions {
 public:
  static constexpr std::size_t kMaxKeys = kMaxBatchKeys;

  Codes start(Store& store, Keys keys);
  void end(Keys keys);
  // 0 if the key may be read.
  std::int64_t check(const std::string& key);

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, Time> ends_;
};

}  // namespace tiffin::mooncake

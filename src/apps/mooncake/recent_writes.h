// Remembers hashes of the keys that this client has put recently, because Mooncake lets only a
// key's writer clear its replicas.
#pragma once

#include <mutex>
#include <string_view>
#include <unordered_set>
#include <utility>

namespace tiffin::mooncake {

// Thread-safe.
class RecentWrites {
 public:
  static constexpr std::size_t kMinRemembered = 65536;

  void add(std::string_view key) {
    const std::scoped_lock lock(mutex_);
    if (newer_.size() >= kMinRemembered) older_ = std::exchange(newer_, {});
    newer_.insert(std::hash<std::string_view>()(key));
  }

  bool contains(std::string_view key) {
    const std::size_t hash = std::hash<std::string_view>()(key);
    const std::scoped_lock lock(mutex_);
    return newer_.contains(hash) || older_.contains(hash);
  }

 private:
  std::mutex mutex_;
  std::unordered_set<std::size_t> newer_;
  std::unordered_set<std::size_t> older_;
};

}  // namespace tiffin::mooncake

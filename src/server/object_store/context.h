// What the components of the object-store tier share.
#pragma once

#include "protocol/s3/bucket.h"
#include "server/locked_store.h"
#include "server/object_store/pack_index.h"
#include "server/object_store/read_health.h"
#include "util/log.h"

namespace tiffin::object_store {

// An engine may be waiting for these requests.
inline constexpr s3::RetryPolicy kUrgent{2, std::chrono::seconds(1), std::chrono::seconds(30)};
inline constexpr s3::RetryPolicy kBackground{3, std::chrono::seconds(2), std::chrono::seconds(30)};

inline constexpr std::uint64_t kMinSizeLimit = 16 * kMiB;

// Counts the tier's problems, and logs each kind at most once in ten seconds. Thread-safe.
class ErrorLog {
 public:
  enum Kind : std::uint8_t { kListing, kRead, kWrite, kDelete, kCorrupt, kKinds };

  // `action` completes the text "cannot ...".
  void add(Kind kind, std::string_view action, const Error& error) {
    if (error.code == Code::kCancelled) return;
    ++count_;
    if (throttles_[kind].allow()) log_warning("object store: cannot {}: {}", action, error.message);
  }
  std::uint64_t count() const { return count_; }

 private:
  std::atomic<std::uint64_t> count_ = 0;
  std::array<LogThrottle, kKinds> throttles_;
};

// No component takes the store's lock while it holds one of its own.
struct Context {
  LockedStore& locked_store;
  s3::Bucket& bucket;
  PackIndex index;
  ReadHealth health;
  ErrorLog errors{};
  std::atomic<std::uint64_t> size_limit = 0;  // 0 while it is unknown.
  std::function<void()> request_sync{};
};

inline std::string key_of_pack(std::string_view name) {
  return fmt::format("{}{}", kPacksFolder, name);
}

inline std::uint64_t unix_ms() {
  return static_cast<std::uint64_t>(wall_time().time_since_epoch() / std::chrono::milliseconds(1));
}

}  // namespace tiffin::object_store

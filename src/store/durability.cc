#include "store/durability.h"

#include <algorithm>

namespace tiffin::store {
namespace {

// Without a request, changes are synced this often, or when so many erasures are remembered.
constexpr std::chrono::seconds kSyncInterval{5};
constexpr std::size_t kMaxRememberedKeys = 65536;
constexpr std::chrono::seconds kStallAfter{30};

}  // namespace

bool Durability::stalled(Time now) const { return syncing_ && now - last_start_ > kStallAfter; }

Time Durability::advance(Time now) {
  if (syncing_) {
    const auto is_behind = [&](const auto& drive) { return drive->scribe().synced() < ticket_; };
    if (std::ranges::any_of(drives_, is_behind)) return Time::max();
    syncing_ = false;
    unsafe_ = std::ranges::any_of(drives_, [](const auto& drive) {
      return drive->scribe().health() == disk::Health::kUnsafe;
    });
    for (const auto& waiter : std::exchange(running_, {}).waiters) waiter();
  }
  const auto is_dirty = [](const auto& drive) { return drive->scribe().has_unsynced_changes(); };
  if (next_.waiters.empty()) {
    if (!next_.any() && std::ranges::none_of(drives_, is_dirty)) return Time::max();
    const Time due = last_start_ + kSyncInterval;
    if (now < due && next_.keys.size() < kMaxRememberedKeys) return due;
  }
  running_ = std::exchange(next_, {});
  syncing_ = true;
  last_start_ = now;
  ++ticket_;
  for (const auto& drive : drives_) drive->sync(ticket_);
  return drives_.empty() ? now : Time::max();
}

}  // namespace tiffin::store

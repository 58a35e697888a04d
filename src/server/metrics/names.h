// The names of the store's enumerators in metrics and events. Each list is in its enum's order.
#pragma once

#include <array>
#include <string_view>

#include "protocol/shm/counts.h"
#include "storage/store/changes.h"

namespace tiffin::monitor {

template <class... Words>
constexpr std::array<std::string_view, sizeof...(Words)> words(Words... each) {
  return {each...};
}

inline constexpr auto kTierNames = words("memory", "disk");
inline constexpr auto kEntranceNames = words("put", "written", "loaded", "restored");
inline constexpr auto kExitNames =
    words("memory_full", "disk_full", "index_full", "quota", "demoted", "removed", "replaced",
          "invalidated", "damaged", "moved", "stale");
inline constexpr auto kFateNames =
    words("memory", "disk", "remote", "stranded", "evicted", "removed", "lost", "absent");
inline constexpr auto kOperationNames =
    words("get", "exists", "put", "reserve", "commit", "remove", "pin", "lease", "wait", "prefetch",
          "demote", "flush", "invalidate", "list", "match", "load", "save");
inline constexpr auto kFailureNames =
    words("invalid_argument", "store_full", "timeout", "unavailable", "leased", "cancelled");

template <class Enum>
constexpr std::size_t place_of(Enum value) {
  return static_cast<std::size_t>(value);
}

static_assert(kTierNames.size() == place_of(store::Tier::kDisk) + 1);
static_assert(kEntranceNames.size() == place_of(store::Entrance::kRestored) + 1);
static_assert(kExitNames.size() == place_of(store::Exit::kStale) + 1);
static_assert(kFateNames.size() == index::kFates);
static_assert(kOperationNames.size() == index::kOperations);
static_assert(kFailureNames.size() == index::CallCounts::kCodes);

}  // namespace tiffin::monitor

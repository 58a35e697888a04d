// The names of the store's enumerators in metrics and events. Each list is in its enum's order.
#pragma once

#include <array>
#include <string_view>

#include "protocol/shm/counts.h"
#include "storage/store/watcher.h"

namespace tiffin::metrics {

template <class... Names>
constexpr std::array<std::string_view, sizeof...(Names)> name_list(Names... names) {
  return {names...};
}

inline constexpr auto kTierNames = name_list("memory", "disk");
inline constexpr auto kInsertReasonNames = name_list("put", "written", "loaded", "restored");
inline constexpr auto kRemovalReasonNames =
    name_list("memory_full", "disk_full", "index_full", "quota", "demoted", "removed", "replaced",
              "invalidated", "damaged", "moved", "stale");
inline constexpr auto kLookupResultNames = name_list(
    "memory", "disk", "remote", "object_store", "stranded", "evicted", "removed", "lost", "absent");
inline constexpr auto kOperationNames =
    name_list("get", "exists", "put", "reserve", "commit", "remove", "pin", "lease", "wait",
              "prefetch", "demote", "flush", "invalidate", "list", "match", "load", "save");
inline constexpr auto kFailureNames =
    name_list("invalid_argument", "store_full", "timeout", "unavailable", "leased", "cancelled");

template <class Enum>
constexpr std::size_t index_of(Enum value) {
  return static_cast<std::size_t>(value);
}

static_assert(kTierNames.size() == index_of(store::Tier::kDisk) + 1);
static_assert(kInsertReasonNames.size() == index_of(store::InsertReason::kRestored) + 1);
static_assert(kRemovalReasonNames.size() == index_of(store::RemovalReason::kStale) + 1);
static_assert(kLookupResultNames.size() == shm::kLookupResults);
static_assert(kOperationNames.size() == shm::kOperations);
static_assert(kFailureNames.size() == shm::CallCounts::kCodes);

}  // namespace tiffin::metrics

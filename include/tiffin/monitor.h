// What a node tells those who watch it. docs/monitoring.md explains the stream of events.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tiffin/result.h"
#include "tiffin/types.h"

namespace tiffin {

// One node's share of a namespace. A value that is in both tiers counts in both.
struct NamespaceInfo {
  std::string name;
  std::uint64_t objects = 0;
  std::uint64_t memory_bytes = 0;
  std::uint64_t disk_bytes = 0;
  std::uint64_t quota_bytes = 0;  // 0 is none.
};

enum class EventType : std::uint8_t {
  kStored,
  kRemoved,
  kCleared,  // All of a namespace has gone, from every tier.
  kGap,      // Events were lost, so what the subscriber knows may be wrong.
  kSynced,   // A listing is complete.
};

// "stored", "removed", "cleared", "gap" or "synced".
std::string_view name_of(EventType type);

struct Event {
  EventType type = EventType::kGap;
  // Rises by one with each change. A gap, and the parts of a listing, repeat the number of the last
  // change that they cover.
  std::uint64_t sequence = 0;
  std::string reason;
  std::string space;
  // These are for kStored and kRemoved.
  std::string tier;  // "memory" or "disk".
  KeyKind kind = KeyKind::kNamed;
  std::string key;
  std::string parent;  // Empty if it has none.
  std::uint64_t size = 0;
  // For kGap: how many changes, or 0 after a restart.
  std::uint64_t missed = 0;
};

// A subscriber's place in a node's stream. The default one stands for the present.
struct EventCursor {
  static Result<EventCursor> parse(std::string_view text);
  // Empty for the default one.
  std::string text() const;

  std::uint64_t epoch = 0;     // Differs for each run of a node.
  std::uint64_t sequence = 0;  // Of the last change that was read.
  std::uint32_t listing = 0;   // Where a listing goes on, or 0.
};

inline constexpr std::chrono::seconds kMaxEventWait{60};

struct EventOptions {
  // At the start and after each gap, list all that is stored, among the changes.
  bool resync = false;
  // How long to wait for a change, up to kMaxEventWait. It is not charged to the timeout.
  std::chrono::milliseconds wait{0};
};

struct EventBatch {
  std::vector<Event> events;
  EventCursor next;
};

}  // namespace tiffin

// Types for monitoring a node: usage by namespace, and the event stream that Client::events()
// reads. docs/operations/monitoring.md describes the stream.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tiffin/result.h"
#include "tiffin/types.h"

namespace tiffin {

// The usage of a namespace, with that of its cache salts but without other namespaces within it. A
// value in both memory and disk counts in both.
struct NamespaceInfo {
  std::string name;
  std::uint64_t objects = 0;
  std::uint64_t memory_bytes = 0;
  std::uint64_t disk_bytes = 0;
  std::uint64_t quota_bytes = 0;  // 0 means no quota.
  // What counts against that quota: the values within the namespace, on all nodes.
  std::uint64_t quota_used_bytes = 0;
  // These count since the node started.
  std::uint64_t hit_keys = 0;
  std::uint64_t missed_keys = 0;
  std::uint64_t hit_tokens = 0;
  std::uint64_t missed_tokens = 0;
  std::uint64_t saved_microseconds = 0;  // See Client::report_saved_time().
};

enum class EventType : std::uint8_t {
  kStored,
  kRemoved,
  kCleared,  // A whole namespace was removed from every tier.
  kGap,      // Events were lost, so the subscriber's state may be out of date.
  kSynced,   // The listing that EventOptions::resync requested is complete.
};

// Returns "stored", "removed", "cleared", "gap" or "synced". The string is static.
std::string_view name_of(EventType type);

struct Event {
  EventType type = EventType::kGap;
  // Increases by one with each change. A gap and the events of a listing repeat the number of the
  // last change that they cover.
  std::uint64_t sequence = 0;
  std::string reason;
  std::string space;  // The name of the namespace.
  // The next five fields are set for kStored and kRemoved.
  std::string tier;  // "memory" or "disk".
  KeyKind kind = KeyKind::kNamed;
  std::string key;
  std::string parent;  // Empty if the object has no parent.
  std::uint64_t size = 0;
  // For kGap: the number of changes lost, or 0 if the node restarted.
  std::uint64_t missed = 0;
};

// A position in a node's event stream. A default-constructed cursor starts at the present.
struct EventCursor {
  // Parses the output of text(). Fails with kInvalidArgument on other input.
  static Result<EventCursor> parse(std::string_view text);
  // Returns the cursor as text, which is empty for the default cursor.
  std::string text() const;

  std::uint64_t epoch = 0;     // Changes each time the node starts.
  std::uint64_t sequence = 0;  // The number of the last change that was read.
  std::uint32_t listing = 0;   // The position at which a listing resumes, or 0.
};

inline constexpr std::chrono::seconds kMaxEventWait{60};

struct EventOptions {
  // Lists all stored objects at the start and after each gap, interleaved with the changes.
  bool resync = false;
  // How long to wait for a change, up to kMaxEventWait. It does not count against the timeout.
  std::chrono::milliseconds wait{0};
};

struct EventBatch {
  std::vector<Event> events;
  EventCursor next;
};

}  // namespace tiffin

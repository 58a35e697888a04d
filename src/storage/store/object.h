// The record that the store keeps for each slot of the index, and the types of its fields.
#pragma once

#include <cstdint>

#include "storage/memory/allocator.h"
#include "storage/store/namespaces.h"
#include "util/clock.h"
#include "util/key.h"
#include "util/numa_node.h"

namespace tiffin::store {

using shm::kNoSlot;
using shm::Slot;

using KeyStateId = std::uint32_t;
inline constexpr KeyStateId kNoKeyState = 0;

// When a value was put, in seconds of Unix time. Its copies on disk and on other nodes keep it.
using PutTime = std::uint32_t;
// For a value that a release without put times has written. It counts as older than any limit.
inline constexpr PutTime kUnknownPutTime = 1;

inline PutTime put_time_now() {
  return static_cast<PutTime>(wall_time().time_since_epoch() / std::chrono::seconds(1));
}

enum class State : std::uint8_t { kFree, kReserved, kStored, kRetired, kPlaceholder };

enum class DiskCopy : std::uint8_t { kNone, kQueued, kWriting, kWritten };

// The cluster's metadata of a value. It is stored on disk and copied to other nodes with the value.
struct ClusterVersion {
  std::uint64_t version = 0;  // Orders the values of a named key. 0 outside a cluster.
  std::uint8_t replicas = 1;
};

struct Object {
  bool in_memory() const { return extent != memory::kNoExtent && !loading; }
  // The size of the value's elements, which guides compression: 1, 2, 4 or 8.
  unsigned element_bytes() const { return 1U << element_bytes_log2; }

  State state = State::kFree;
  KeyKind kind = KeyKind::kNamed;
  Pin pin = Pin::kNone;
  DiskCopy copy = DiskCopy::kNone;
  bool loading : 1 = false;  // Being read from disk into `extent`.
  bool counted_as_unevictable : 1 = false;
  bool grouped : 1 = false;  // Put atomically with others.
  bool hidden : 1 = false;
  bool is_from_client : 1 = false;  // Put through this node in this run, and not copied to it.
  std::uint8_t element_bytes_log2 : 2 = 0;
  std::uint8_t replicas = 1;
  // The preference of the last client that put or loaded the object. It is not stored on disk.
  NumaNodeId preferred_numa_node = kAnyNumaNode;
  NamespaceId namespace_id = kNoNamespace;
  memory::ExtentId extent = memory::kNoExtent;
  KeyStateId key_state = kNoKeyState;
  KeyStateId parent = kNoKeyState;
  std::uint64_t version = 0;
};

struct PinRequest {
  Pin pin = Pin::kNone;
  Time soft_until{};
  bool keeps_stronger = false;  // See wire::PinSetting.
};

struct Occupancy {
  std::uint64_t reserved_bytes = 0;  // Being filled by a client or by a disk read.
  std::uint64_t retired_bytes = 0;
  // Hard-pinned or leased, and neither on disk nor queued for it.
  std::uint64_t unevictable_bytes = 0;
  std::uint64_t hard_pinned_objects = 0;
  std::uint64_t soft_pinned_bytes = 0;
};

}  // namespace tiffin::store

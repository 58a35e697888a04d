// The requests with which a KV hit in a cluster is found, leased and loaded. Only a member of a
// cluster serves them.
//
// FindBlocks and LeaseBlocks cover a whole prompt, so that the node asks each other node only once.
// Their lists are packed into strings, and so are not limited to kMaxListItems.
#pragma once

#include <array>
#include <cstring>
#include <optional>

#include "protocol/wire/messages.h"

namespace tiffin::wire {

inline constexpr std::size_t kBlockKeyBytes = 16;
inline constexpr std::size_t kMaxBlockKeys = std::size_t{1} << 18U;  // In one request.

template <class T>
std::string_view pack(std::span<const T> items) {
  static_assert(std::has_unique_object_representations_v<T>);
  return {reinterpret_cast<const char*>(items.data()), items.size_bytes()};
}

// Returns nothing if `packed` ends within an item.
template <class T>
std::optional<std::vector<T>> unpack(std::string_view packed) {
  if (packed.size() % sizeof(T) != 0) return std::nullopt;
  std::vector<T> items(packed.size() / sizeof(T));
  if (!items.empty()) std::memcpy(items.data(), packed.data(), packed.size());
  return items;
}

struct BlockKeys {
  std::string_view namespace_name;
  std::string_view packed;  // Each key has kBlockKeyBytes.
  TIFFIN_FIELDS(self.namespace_name, self.packed)
};

// One replica of a block.
struct BlockLocation {
  std::uint64_t size = 0;  // 0 for a miss.
  std::uint32_t node = 0;  // An index into the message's list of nodes.
  // For a client on the network: the replying node's shm::LookupResult.
  std::uint16_t lookup_result = 0;
  // Not 0 if the replying node's local clients keep reading the block from other nodes.
  std::uint16_t is_hot = 0;
};

struct BlockLocations {
  static constexpr Type kType = Type::kBlockLocations;
  std::vector<std::string> nodes;  // HOST:PORT. In a reply, the first is the node that replies.
  std::string packed;              // A BlockLocation for each key.
  LeaseId lease = LeaseId::kNone;
  TIFFIN_FIELDS(self.nodes, self.packed, self.lease)
};

struct FindBlocks {
  static constexpr Type kType = Type::kFindBlocks;
  using Reply = BlockLocations;
  BlockKeys blocks;
  bool verify = false;   // As in Find.
  bool is_read = false;  // The client will read the blocks, and no lease has reported that.
  std::uint32_t budget_ms = 0;
  TIFFIN_FIELDS(self.blocks, self.verify, self.is_read, self.budget_ms)
};

// Like Lease. The node tries the replicas in `hints` before it looks a key up, and replies with the
// replicas that it has leased.
struct LeaseBlocks {
  static constexpr Type kType = Type::kLeaseBlocks;
  using Reply = BlockLocations;
  BlockKeys blocks;
  BlockLocations hints;
  std::uint64_t origin = 0;
  std::uint64_t ttl_ms = 0;
  bool read_ahead = true;
  std::uint32_t budget_ms = 0;
  TIFFIN_FIELDS(self.blocks, self.hints, self.origin, self.ttl_ms, self.read_ahead, self.budget_ms)
};

// Asks the node to copy blocks from other nodes into its own memory, as far as they fit. It replies
// with the number that this request has copied. The client then looks for them in the shared index.
struct PullBlocks {
  static constexpr Type kType = Type::kPullBlocks;
  using Reply = NumberReply;
  struct Item {
    std::string_view key;
    std::string_view parent;
    std::uint64_t size = 0;
    std::uint32_t node = 0;  // An index into `nodes`. It is a hint.
    TIFFIN_FIELDS(self.key, self.parent, self.size, self.node)
  };
  std::string_view namespace_name;
  std::vector<std::string> nodes;
  std::vector<Item> items;
  // If another request is copying any of the blocks: whether to wait for it, or to do nothing.
  bool wait = true;
  std::uint32_t budget_ms = 0;
  TIFFIN_FIELDS(self.namespace_name, self.nodes, self.items, self.wait, self.budget_ms)
};

// For a member that is still starting. It replies once it is sure that it has missed no
// invalidation of the namespace. The reply's number is unused.
struct CheckNamespace {
  static constexpr Type kType = Type::kCheckNamespace;
  using Reply = NumberReply;
  std::string_view namespace_name;
  std::uint32_t budget_ms = 0;
  TIFFIN_FIELDS(self.namespace_name, self.budget_ms)
};

}  // namespace tiffin::wire

// The sending side of replication: copies or moves local values to other nodes. The sender chooses
// the receivers and sends them PullReplicas, and they read the bytes.
#pragma once

#include "server/cluster/budget.h"
#include "server/cluster/site.h"

namespace tiffin::cluster {

struct Shipment {
  bool is_done() const { return gone || holders.size() >= wanted; }

  std::string_view key;
  std::uint64_t version = 0;
  std::size_t wanted = 1;
  std::vector<std::uint64_t> holders;  // The incarnations that count towards `wanted`.
  bool needs_disk = false;             // A replica counts only once it is durable.
  bool gone = false;                   // This node no longer has the value.
};

struct Manner {
  bool evict = true;    // If false, only nodes with spare capacity accept a replica.
  bool whole = false;   // Each receiver stores all of the values or none.
  bool moving = false;  // The local replica will be deleted afterwards.
  // The only receiver, if it asked for hot blocks. Its replicas are neither pinned nor repaired.
  std::optional<Seat> borrower = std::nullopt;
};

// Fails unless all tasks are done, with kStoreFull if only space was lacking. Two replicas share a
// host only if every host already has one. The keys must be distinct.
Status ship(const Site& site, const View& view, const Scope& scope, std::span<Shipment> shipments,
            const Manner& manner, Budget& budget);

struct Moved {
  std::uint64_t objects = 0;
  std::uint64_t bytes = 0;
  Status obstacle;  // Why some values were not moved.
};

enum class Urgency : std::uint8_t {
  kIfRoom,  // Only to nodes with spare capacity.
  kEvict,
  // The local replica is about to be lost, so one other is enough and leases are ignored.
  kStopping,
};

// Ensures that other nodes have enough replicas, and then deletes the local one. A value that is on
// this node's disk, or queued for it, must first be durable on theirs. Adds to `moved`.
void move_out(const Site& site, const wire::Keys& keys, Urgency urgency, Budget& budget,
              Moved& moved);

}  // namespace tiffin::cluster

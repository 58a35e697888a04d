// Has other nodes copy values that this one holds.
#pragma once

#include "server/cluster/budget.h"
#include "server/cluster/site.h"

namespace tiffin::cluster {

struct Shipment {
  bool is_done() const { return gone || holders.size() >= wanted; }

  std::string_view key;
  std::uint64_t version = 0;
  std::size_t wanted = 1;
  std::vector<std::uint64_t> holders;  // The incarnations that count towards it.
  bool needs_disk = false;             // A holder counts only once it has synced its copy.
  bool gone = false;                   // This node has the value no more.
};

struct Manner {
  bool evict = true;    // Or else only to nodes that have room to spare.
  bool whole = false;   // Each receiver takes all or none.
  bool moving = false;  // This node's own copy is about to go.
  // The only receiver. Its copies are not pinned, and are not kept up.
  std::optional<Seat> borrower = std::nullopt;
};

// Fails unless all are done: as kStoreFull if only room was lacking. Two holders share a host only
// when every host has one. The keys are distinct.
Status ship(const Site& site, const View& view, const Scope& scope, std::span<Shipment> shipments,
            const Manner& manner, Budget& budget);

struct Moved {
  std::uint64_t objects = 0;
  std::uint64_t bytes = 0;
  Status obstacle;  // Why some stayed.
};

enum class Urgency : std::uint8_t {
  kIfRoom,  // Only to nodes that have room to spare.
  kEvict,
  kStopping,  // The copy here is about to be lost, so one elsewhere will do, whatever its leases.
};

// Makes sure that other nodes have enough copies, and then drops the one here. A value that is on
// this node's disk, or on its way there, must be on theirs first. Adds to `moved`.
void move_out(const Site& site, const wire::Keys& keys, Urgency urgency, Budget& budget,
              Moved& moved);

}  // namespace tiffin::cluster

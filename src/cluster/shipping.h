// Has other nodes copy values that this one holds.
#pragma once

#include "cluster/budget.h"
#include "cluster/site.h"

namespace tiffin::cluster {

struct Shipment {
  bool is_done() const { return gone || holders.size() >= wanted; }

  std::string_view key;
  std::uint64_t version = 0;
  std::size_t wanted = 1;
  std::vector<std::uint64_t> holders;  // The incarnations that count towards it.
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

// Makes sure that other nodes have enough copies, and then drops the one here. Adds to `moved`.
void move_out(const Site& site, const wire::Keys& keys, bool evict, Budget& budget, Moved& moved);

}  // namespace tiffin::cluster

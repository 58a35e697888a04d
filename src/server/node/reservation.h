// Memory that has been reserved for a put, and that a client is filling.
#pragma once

#include <vector>

#include "server/cluster/operations/put_coordinator.h"

namespace tiffin::node {

// A network transfer into the reservation shares ownership of it, so that it outlives a session
// that ends meanwhile. The last owner must release it under the store's lock.
class Reservation {
 public:
  enum class FillState : std::uint8_t { kEmpty, kInProgress, kFilled };

  Reservation(LockedStore& locked_store, cluster::PendingPut granted, bool over_network)
      : put(std::move(granted)),
        filled(over_network ? put.slots.size() : 0),
        locked_store_(locked_store) {}
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() {
    for (const store::Slot slot : put.slots) locked_store_.store().abort(slot);
  }

  cluster::PendingPut put;
  std::vector<FillState> filled;  // For each slot. Empty for a local client.
  bool is_filled_by_gpu = false;

 private:
  LockedStore& locked_store_;
};

}  // namespace tiffin::node

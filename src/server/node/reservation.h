// Memory that has been reserved for a put, and that a client is filling.
#pragma once

#include <vector>

#include "server/cluster/putting.h"

namespace tiffin::node {

// A network transfer into the reservation shares ownership of it, so that it outlives a session
// that ends meanwhile. The last owner must release it under the store's lock.
class Reservation {
 public:
  enum class Filled : std::uint8_t { kNo, kUnderWay, kYes };

  Reservation(LockedStore& desk, cluster::Put granted, bool over_network)
      : put(std::move(granted)), filled(over_network ? put.slots.size() : 0), desk_(desk) {}
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() {
    for (const store::Slot slot : put.slots) desk_.store().abort(slot);
  }

  cluster::Put put;
  std::vector<Filled> filled;  // For each slot. Empty for a local client.
  bool is_filled_by_gpu = false;

 private:
  LockedStore& desk_;
};

}  // namespace tiffin::node

#pragma once

#include <vector>

#include "server/cluster/putting.h"

namespace tiffin::node {

// Memory that a client is filling. A transfer into it owns a share, so that it outlasts a session
// that ends meanwhile. The last share must go under the store's lock.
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
  std::vector<Filled> filled;  // For each slot, unless the client shares the memory.
  bool is_filled_by_gpu = false;

 private:
  LockedStore& desk_;
};

}  // namespace tiffin::node

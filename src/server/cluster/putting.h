// Commits a reservation in a cluster. The bytes stay where they are.
#pragma once

#include "server/cluster/budget.h"
#include "server/cluster/site.h"

namespace tiffin::cluster {

// A reservation that has been filled.
struct Put {
  std::string space;
  KeyKind kind = KeyKind::kNamed;
  std::vector<Slot> slots;
  wire::PinSetting pin;
  bool overwrite = false;
  bool atomic = false;
  bool wait_for_room = false;
  std::uint8_t replicas = 1;
};

struct PutHooks {
  std::function<void(std::span<const Digest>)> on_stored;
  // The values are stored, but may lack copies, or older ones may be left.
  std::function<void()> on_unfinished;
};

// Ends the reservation either way. The caller wakes the event loop, once it has answered.
Result<wire::Outcomes> commit(const Site& site, const Put& put, const PutHooks& hooks,
                              Budget& budget);

}  // namespace tiffin::cluster

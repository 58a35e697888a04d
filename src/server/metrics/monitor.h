// All that watches a node's store. The store's lock guards it.
#pragma once

#include "server/metrics/event_log.h"
#include "server/metrics/traffic.h"
#include "storage/store/store.h"

namespace tiffin::monitor {

// It watches `store` for the rest of that one's life, so it must outlive it.
struct Monitor {
  explicit Monitor(store::Store& store) : traffic(store.objects()), events(store.objects()) {
    store.watch(traffic);
    store.watch(events);
  }
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

  Traffic traffic;
  EventLog events;
};

}  // namespace tiffin::monitor

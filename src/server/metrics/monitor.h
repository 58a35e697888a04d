// All that watches a node's store. The store's lock guards it.
#pragma once

#include "server/metrics/event_log.h"
#include "server/metrics/traffic.h"

namespace tiffin::monitor {

// It watches `catalog` for the rest of that one's life, so it must outlive it.
struct Monitor {
  explicit Monitor(store::Catalog& catalog) : traffic(catalog), events(catalog) {
    catalog.watch(traffic);
    catalog.watch(events);
  }
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

  Traffic traffic;
  EventLog events;
};

}  // namespace tiffin::monitor

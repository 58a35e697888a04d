// Bundles the watchers that collect a store's metrics and events. The store's lock guards them.
#pragma once

#include "server/metrics/event_log.h"
#include "server/metrics/traffic.h"
#include "storage/store/store.h"

namespace tiffin::metrics {

// It never stops watching `store`, so it must outlive the store.
struct Monitor {
  explicit Monitor(store::Store& store) : traffic(store.objects()), events(store.objects()) {
    store.watch(traffic);
    store.watch(events);
  }
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

  TierTraffic traffic;
  EventLog events;
};

}  // namespace tiffin::metrics

// Binds the monitoring calls: metrics, namespaces and events.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "task.h"

namespace tiffin::python {
namespace {

Task read_namespaces(const Client& client) {
  const auto call = [](const Client& self, const CallOptions& options) {
    return self.namespaces(options);
  };
  return make_task(client, call, [](const std::vector<NamespaceInfo>& namespaces) {
    nb::list tuples;
    for (const NamespaceInfo& ns : namespaces) {
      tuples.append(nb::make_tuple(to_bytes(ns.name), ns.objects, ns.memory_bytes, ns.disk_bytes,
                                   ns.quota_bytes));
    }
    return tuples;
  });
}

Task read_events(const Client& client, std::string_view cursor, bool resync, double wait) {
  const auto call = [from = value_or_raise(EventCursor::parse(cursor)),
                     event_options = EventOptions{resync, milliseconds_of(wait, "wait")}](
                        const Client& self, const CallOptions& options) {
    return self.events(from, event_options, options);
  };
  return make_task(client, call, [](const EventBatch& batch) {
    nb::list tuples;
    for (const Event& event : batch.events) {
      tuples.append(nb::make_tuple(name_of(event.type), event.sequence, event.reason,
                                   to_bytes(event.space), event.tier, event.kind == KeyKind::kBlock,
                                   to_bytes(event.key), to_bytes(event.parent), event.size,
                                   event.missed));
    }
    return nb::make_tuple(tuples, batch.next.text());
  });
}

}  // namespace

void bind_monitor(nb::module_& module) {
  module.def("metrics", &no_argument_task<&Client::metrics>);
  module.def("namespaces", &read_namespaces);
  module.def("report_saved_time", [](const Client& client, double seconds) {
    const auto time =
        std::chrono::duration_cast<std::chrono::microseconds>(duration_of(seconds, "seconds"));
    value_or_raise(without_gil([&] { return client.report_saved_time(time); }));
  });
  module.def("events", &read_events);
}

}  // namespace tiffin::python

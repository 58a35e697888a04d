// Binds the monitoring calls: metrics, namespaces and events.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "task.h"

namespace tiffin::python {
namespace {

nb::bytes as_python_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

Task read_metrics(const Client& client) {
  return make_task(
      client, [](const Client& self, const CallOptions& options) { return self.metrics(options); },
      kCast);
}

Task read_namespaces(const Client& client) {
  const auto call = [](const Client& self, const CallOptions& options) {
    return self.namespaces(options);
  };
  return make_task(client, call, [](const std::vector<NamespaceInfo>& namespaces) {
    nb::list tuples;
    for (const NamespaceInfo& ns : namespaces) {
      tuples.append(nb::make_tuple(as_python_bytes(ns.name), ns.objects, ns.memory_bytes,
                                   ns.disk_bytes, ns.quota_bytes));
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
                                   as_python_bytes(event.space), event.tier,
                                   event.kind == KeyKind::kBlock, as_python_bytes(event.key),
                                   as_python_bytes(event.parent), event.size, event.missed));
    }
    return nb::make_tuple(tuples, batch.next.text());
  });
}

}  // namespace

void bind_monitor(nb::module_& module) {
  module.def("metrics", &read_metrics);
  module.def("namespaces", &read_namespaces);
  module.def("events", &read_events);
}

}  // namespace tiffin::python

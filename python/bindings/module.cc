// Defines the extension tiffin._native. The Python package wraps it, and has the public API with
// its defaults and documentation.
#include "module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "calls.h"
#include "protocol/transport/secret.h"
#include "tiffin/node.h"
#include "util/kernels/non_temporal.h"
#include "util/sizes.h"

namespace tiffin::python {
namespace {

struct EmbeddedNode {
  std::optional<Node> node;
  std::string address;
  bool has_disk;  // Without a disk, losing the hard pins at the stop is expected, not an error.
};

// Each disk is given as (folder, size, write budget).
using Disks = std::vector<std::tuple<nb::bytes, std::uint64_t, std::uint64_t>>;

// By namespace: a quota in bytes, or a maximum age in seconds.
using Limits = std::vector<std::tuple<nb::bytes, std::uint64_t>>;

// The fields of ObjectStoreOptions.
using ObjectStore = std::tuple<std::string, std::optional<std::uint64_t>, std::uint64_t, bool>;

void start_node(EmbeddedNode* self, std::uint64_t memory_bytes, const Disks& disks,
                std::string_view disk_io, std::string socket_path, std::uint64_t max_objects,
                std::string_view eviction, const Limits& quotas, const Limits& max_ages,
                std::optional<unsigned> numa_node, const nb::bytes& trace_path,
                std::string_view disk_admission, std::uint64_t disk_min_speed,
                bool disk_compression, const ObjectStore& object_store) {
  NodeOptions options{.memory_bytes = memory_bytes,
                      .socket_path = std::move(socket_path),
                      .max_objects = max_objects,
                      .eviction = value_or_raise(parse_eviction(eviction)),
                      .disk_admission = value_or_raise(parse_disk_admission(disk_admission)),
                      .disk_compression = disk_compression,
                      .disk_min_speed = disk_min_speed,
                      .numa_node = numa_node,
                      .trace_path = {trace_path.c_str(), trace_path.size()}};
  const auto& [url, size_limit, connections, plaintext] = object_store;
  options.object_store = {url, size_limit,
                          static_cast<unsigned>(std::min<std::uint64_t>(connections, UINT32_MAX)),
                          plaintext};
  for (const auto& [ns, bytes] : quotas) options.quotas[{ns.c_str(), ns.size()}] = bytes;
  for (const auto& [ns, seconds] : max_ages)
    options.max_ages[{ns.c_str(), ns.size()}] =
        std::chrono::seconds(std::min<std::uint64_t>(seconds, INT64_MAX));
  const DiskIo io = value_or_raise(parse_disk_io(disk_io));
  for (const auto& [folder, size, budget] : disks) {
    options.disks.push_back({{folder.c_str(), folder.size()}, size, budget, io});
  }
  const Node node = value_or_raise(without_gil([&] { return Node::start(options); }));
  new (self) EmbeddedNode{node, node.address(), !disks.empty()};
}

void bind_node(nb::module_& module) {
  nb::class_<EmbeddedNode>(module, "Node")
      .def("__init__", &start_node, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), kAnyOrNone, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg())
      .def_ro("address", &EmbeddedNode::address)
      .def("stop", [](EmbeddedNode& self) {
        std::optional<Node> stopping = std::exchange(self.node, std::nullopt);
        const Status flushed = without_gil([&] {
          const std::optional<Node> last = std::move(stopping);
          return last ? last->stop() : Status();
        });
        return flushed.ok() || !self.has_disk ? nb::none() : exception_of(flushed.error());
      });
}

}  // namespace
}  // namespace tiffin::python

NB_MODULE(_native, module) {
  using namespace tiffin;
  using namespace tiffin::python;
  // A store that is still open when the interpreter exits is normal.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = TIFFIN_VERSION;
  module.def("parse_size", [](std::string_view text) { return value_or_raise(parse_size(text)); });
  module.def("read_token_file", [](const nb::bytes& path) {
    return to_bytes(value_or_raise(transport::read_token_file({path.c_str(), path.size()})));
  });
  module.def("salt_suffix",
             [](const nb::bytes& salt) { return salt_suffix({salt.c_str(), salt.size()}); });
  module.def("read_first_token", [](const nb::bytes& path) {
    return to_bytes(value_or_raise(transport::read_tokens({path.c_str(), path.size()}))[0]);
  });
  module.def("instruction_set", &kernels::instruction_set);
  bind_node(module);
  bind_tasks(module);
  bind_handles(module);
  bind_client(module);
  bind_monitor(module);
  bind_addresses(module);
  bind_log(module);
  bind_layouts(module);
  bind_kv(module);
  bind_plans(module);
  bind_documents(module);
  bind_block_manager(module);
}

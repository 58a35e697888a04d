// tiffin._native. The public API, with its defaults and documentation, is the Python around it.
#include "module.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/sizes.h"
#include "calls.h"
#include "kernels/stream.h"
#include "tiffin/node.h"

namespace tiffin::python {
namespace {

struct EmbeddedNode {
  std::optional<Node> node;
  std::string address;
};

void bind_node(nb::module_& module) {
  nb::class_<EmbeddedNode>(module, "Node")
      .def("__init__",
           [](EmbeddedNode* self, std::uint64_t memory_bytes, std::string socket_path,
              std::uint64_t max_objects) {
             Node node = value_of(without_gil([&] {
               return Node::start({.memory_bytes = memory_bytes,
                                   .socket_path = socket_path,
                                   .max_objects = max_objects});
             }));
             new (self) EmbeddedNode{node, node.address()};
           })
      .def_ro("address", &EmbeddedNode::address)
      .def("stop", [](EmbeddedNode& self) {
        std::optional<Node> stopping = std::exchange(self.node, std::nullopt);
        without_gil([&] { stopping.reset(); });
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
  module.def("parse_size", [](std::string_view text) { return value_of(parse_size(text)); });
  module.def("instruction_set", &kernels::instruction_set);
  bind_node(module);
  bind_tasks(module);
  bind_holds(module);
  bind_client(module);
  bind_kv(module);
}

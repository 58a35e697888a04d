// tiffin._native.mooncake, which the tiffin-mooncake package presents as mooncake.store.
#include <nanobind/stl/string_view.h>

#include "arguments.h"

namespace tiffin::python {
namespace drop_in {
namespace {

using std::chrono::milliseconds;

std::string text_in(const nb::dict& given, const char* name) {
  return nb::cast<Key>(given[name]).text;
}

std::uint64_t number_in(const nb::dict& given, const char* name) {
  return nb::cast<std::uint64_t>(given[name]);
}

// The names are those of tiffin_mooncake's Settings.
Settings settings_of(const nb::dict& given) {
  const auto text = std::bind_front(text_in, given);
  const auto number = std::bind_front(number_in, given);
  Settings settings{
      .node = {.memory_bytes = number("memory_bytes"),
               .lookup_lease = milliseconds(number("lease_ms"))},
      .attach_to = text("attach_to"),
      .token = text("token"),
      .space = text("namespace"),
      .local_buffer_bytes = number("local_buffer_bytes"),
      .soft_pins = {milliseconds(number("soft_pin_ms")), milliseconds(number("max_soft_pin_ms"))}};
  if (const std::string folder = text("disk"); !folder.empty())
    settings.node.disks.push_back({folder, number("disk_bytes")});
  settings.node.network = {
      .listen = text("listen"),
      .token = settings.token,
      .insecure = true,
      .transport = nb::cast<bool>(given["ucx"]) ? Transport::kUcx : Transport::kTcp,
      .etcd = {nb::cast<std::vector<std::string>>(given["roster"])},
      .label = text("label"),
      .liveness = std::chrono::seconds(number("liveness_seconds"))};
  return settings;
}

void close(Handle& self) {
  std::shared_ptr<Store> store = std::exchange(self.store, nullptr);
  if (store) without_gil([&] { std::exchange(store, nullptr)->close(); });
}

void open(Handle& self, const nb::dict& given) {
  const Settings settings = settings_of(given);
  std::shared_ptr<Store> opened = value_of(without_gil([&] { return Store::open(settings); }));
  close(self);
  self.store = std::move(opened);
}

int check_health(Handle& self) {
  return self.store ? self.run(1, [](Store& store) { return store.check_health().ok() ? 0 : 2; })
                    : 1;
}

std::int64_t code_or_zero(const Status& status) {
  return status.ok() ? 0 : code_of(status.error());
}

std::int64_t register_buffer(Handle& self, std::uint64_t address, std::uint64_t size) {
  return self.run(kInvalid,
                  [&](Store& store) { return code_or_zero(store.buffers().add(address, size)); });
}

std::int64_t unregister_buffer(Handle& self, std::uint64_t address) {
  return self.run(kInvalid,
                  [&](Store& store) { return code_or_zero(store.buffers().remove(address)); });
}

}  // namespace
}  // namespace drop_in

void bind_mooncake(nb::module_& module) {
  using namespace drop_in;
  nb::module_ inner = module.def_submodule("mooncake");
  inner.def("log", [](std::string_view text) { mooncake::log(text); });
  inner.def("log_once", &log_once);
  bind_types(inner);

  StoreClass store(inner, "Store");
  store.def(nb::init<>())
      .def("_open", &drop_in::open)
      .def("_close", &drop_in::close)
      .def("health_check", &check_health)
      .def("register_buffer", &register_buffer, "buffer_ptr"_a, "size"_a)
      .def("unregister_buffer", &unregister_buffer, "buffer_ptr"_a);
  bind_keys(store);
  bind_values(store);
  bind_pointers(store);
  bind_ranges(store);
  bind_tensors(store);
}

}  // namespace tiffin::python

// Defines the extension tiffin_mooncake._native, which Python presents as mooncake.store.
#include <nanobind/stl/string_view.h>

#include "apps/mooncake/certificate.h"
#include "arguments.h"
#include "protocol/transport/secret.h"
#include "server/membership/etcd_client.h"
#include "util/paths.h"

namespace tiffin::python::drop_in {
namespace {

using std::chrono::milliseconds;

std::string text_in(const nb::dict& fields, const char* name) {
  return nb::cast<Key>(fields[name]).text;
}

std::uint64_t number_in(const nb::dict& fields, const char* name) {
  return nb::cast<std::uint64_t>(fields[name]);
}

bool flag_in(const nb::dict& fields, const char* name) { return nb::cast<Flag>(fields[name]).on; }

nb::bytes as_bytes(Result<std::string>&& result) {
  return to_bytes(value_or_raise(std::move(result)));
}

// The dict has the fields of tiffin_mooncake's MembershipClient.
EtcdOptions etcd_options_of(const nb::dict& fields) {
  const auto text = std::bind_front(text_in, fields);
  return {.urls = nb::cast<std::vector<std::string>>(fields["urls"]),
          .ca_file = text("ca_file"),
          .cert_file = text("cert_file"),
          .key_file = text("key_file"),
          .shared_certificate = text("shared_certificate"),
          .user = text("user"),
          .password = text("password"),
          .allow_plaintext = flag_in(fields, "allow_plaintext"),
          .name = text("name")};
}

// The dict has the fields of tiffin_mooncake's Settings, with those of Policy under "policy".
Settings settings_of(const nb::dict& fields) {
  const auto policy = nb::cast<nb::dict>(fields["policy"]);
  const auto text = std::bind_front(text_in, fields);
  const auto number = std::bind_front(number_in, fields);
  const auto time = [&](const char* name) { return milliseconds(number_in(policy, name)); };
  Settings settings{.node = {.memory_bytes = number("memory_bytes"),
                             .lookup_lease = time("lease_ms"),
                             .evict_soft_pins = flag_in(policy, "evict_soft_pins"),
                             .evict_from_disk = flag_in(fields, "evict_from_disk")},
                    .attach_to = text_in(policy, "attach_to"),
                    .namespace_name = text("namespace"),
                    .local_buffer_bytes = number("local_buffer_bytes"),
                    .soft_pins = {time("soft_pin_ms"), time("max_soft_pin_ms")}};
  if (const std::string folder = text("disk"); !folder.empty())
    settings.node.disks.push_back({folder, number("disk_bytes")});
  NetworkOptions& network = settings.node.network;
  network.listen = text("listen");
  network.token = text("token");
  // The token is empty only if the operator has set TIFFIN_INSECURE.
  network.insecure = network.token.empty();
  network.plaintext = flag_in(fields, "plaintext");
  network.transport = flag_in(fields, "ucx") ? Transport::kUcx : Transport::kTcp;
  network.force_join = flag_in(fields, "force_join") ? ForceJoin::kKeep : ForceJoin::kNever;
  network.label = text("label");
  network.liveness = std::chrono::seconds(number_in(policy, "liveness_seconds"));
  if (const nb::object membership = fields["membership"]; !membership.is_none()) {
    network.etcd = etcd_options_of(nb::cast<nb::dict>(membership));
    network.cluster = text_in(nb::cast<nb::dict>(membership), "cluster");
  }
  return settings;
}

nb::bytes post(const nb::dict& membership, const std::string& path, const std::string& body) {
  const auto client = value_or_raise(membership::EtcdClient::create(etcd_options_of(membership)));
  return as_bytes(without_gil([&] { return client->post(path, body, kMembershipTimeout); }));
}

bool close(PythonStore& self) {
  std::shared_ptr<Store> store = std::exchange(self.store, nullptr);
  return !store || without_gil([&] { return std::exchange(store, nullptr)->close(); });
}

// Returns the embedded node's name in the membership, or "" if the client has no node.
std::string open(PythonStore& self, const nb::dict& fields) {
  const Settings settings = settings_of(fields);
  std::shared_ptr<Store> opened =
      value_or_raise(without_gil([&] { return Store::open(settings); }));
  close(self);
  self.store = std::move(opened);
  return self.store->member_name();
}

int check_health(PythonStore& self) {
  return self.store ? self.run(1, [](Store& store) { return store.check_health().ok() ? 0 : 2; })
                    : 1;
}

std::int64_t code_or_zero(const Status& status) {
  return status.ok() ? 0 : report_error(status.error());
}

std::int64_t register_buffer(PythonStore& self, std::uint64_t address, std::uint64_t size) {
  return self.run(kInvalid,
                  [&](Store& store) { return code_or_zero(store.buffers().add(address, size)); });
}

std::int64_t unregister_buffer(PythonStore& self, std::uint64_t address) {
  return self.run(kInvalid,
                  [&](Store& store) { return code_or_zero(store.buffers().remove(address)); });
}

void bind_module(nb::module_& module) {
  // A store that is still open when the interpreter exits is normal.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = TIFFIN_VERSION;
  module.def("log", [](std::string_view text) { mooncake::log(text); });
  module.def("log_once", &log_once);
  module.def("state_folder", [] { return as_bytes(state_folder()); });
  module.def("default_token_path",
             [] { return as_bytes(transport::default_token_path("mooncake")); });
  module.def("read_or_create_token",
             [](const Key& path) { return as_bytes(transport::read_or_create_token(path.text)); });
  module.def("certificate_of",
             [](const Key& token) { return as_bytes(certificate_of(token.text)); });
  module.def("post", &post);
  bind_types(module);

  StoreClass store(module, "Store");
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

}  // namespace
}  // namespace tiffin::python::drop_in

NB_MODULE(_native, module) { tiffin::python::drop_in::bind_module(module); }
